#include "claim.h"

#include "segment.h"

namespace backreel::detail {
namespace {

constinit ForkSafeMutex tapes_mutex;

void check_runnable(const Records& records) {
  const Segment* checked = nullptr;
  for (const auto& record : records) {
    record->check_runnable();
    const Segment* segment = record->place.segment.get();
    if (segment != nullptr && segment != checked) check_unchanged(*segment);
    checked = segment;
  }
}

}  // namespace

std::unique_lock<ForkSafeMutex> lock_tapes() { return std::unique_lock(tapes_mutex); }

Claim::Claim(const std::shared_ptr<Record>& root, bool retains) : retains_(retains) {
  const auto lock = lock_tapes();
  records_ = reachable_from(root);
  check_runnable(records_);
  for (const auto& record : records_) {
    if (record->leaf) break;
    if (retains) ++record->retaining_passes;
    record->spent = !retains;
  }
}

Claim::~Claim() {
  if (records_.back() == nullptr) return;
  const auto lock = lock_tapes();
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
