#include "autograd/claim.h"

#include "autograd/segment.h"

namespace backreel::detail {
namespace {

constinit ForkSafeMutex tapes_mutex;

}  // namespace

std::unique_lock<ForkSafeMutex> lock_tapes() { return std::unique_lock(tapes_mutex); }

Claim::Claim(const std::shared_ptr<Record>& root, bool retains) : retains_(retains) {
  const auto lock = lock_tapes();
  records_ = reachable_from(root);
  const Segment* checked = nullptr;
  size_t taken = 0;
  try {
    for (; taken < records_.size() && !records_[taken]->leaf; ++taken) {
      Record& record = *records_[taken];
      record.check_runnable();
      const Segment* segment = record.place.segment.get();
      if (segment != nullptr && segment != checked) check_unchanged(*segment);
      checked = segment;
      if (retains) ++record.retaining_passes;
      record.spent = !retains;
    }
  } catch (...) {
    records_.resize(taken);
    hand_back();
    throw;
  }
}

Claim::~Claim() {
  if (records_.back() == nullptr) return;
  const auto lock = lock_tapes();
  hand_back();
}

void Claim::hand_back() {
  for (const auto& record : records_) {
    if (record == nullptr || record->leaf) continue;
    if (retains_) {
      --record->retaining_passes;
    } else {
      record->spent = false;
    }
  }
}

}  // namespace backreel::detail
