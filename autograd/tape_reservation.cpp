#include "autograd/tape_reservation.h"

#include "autograd/recompute/segment.h"

namespace backreel::detail {

TapeReservation::TapeReservation(const std::shared_ptr<Record>& root, bool retains) : retains_(retains) {
  const std::scoped_lock lock(tapes_mutex);
  records_ = reachable_from(root);
  const RecomputeSegment* checked = nullptr;
  for (const auto& record : records_) {
    if (record->leaf) break;  // Leaves come last.
    record->check_runnable();
    const RecomputeSegment* segment = record->segment_ref.segment.get();
    if (segment != nullptr && segment != checked) check_unchanged(*segment);
    checked = segment;
  }
  for (const auto& record : records_) {
    if (record->leaf) break;
    if (retains) ++record->retaining_passes;
    record->consumed = !retains;
  }
}

TapeReservation::~TapeReservation() {
  if (records_.back() == nullptr) return;
  const std::scoped_lock lock(tapes_mutex);
  for (const auto& record : records_) {
    if (record == nullptr || record->leaf) continue;
    if (retains_) {
      --record->retaining_passes;
    } else {
      record->consumed = false;
    }
  }
}

}  // namespace backreel::detail
