#pragma once

#include "autograd/tape.h"

namespace backreel::detail {

// While it is held no pass starts, so a record that is not consumed yet cannot be freed.
inline constinit ForkSafeMutex tapes_mutex;

// Reserves the records of one backward pass, all or none. So of two threads that would free the same record,
// one runs its whole pass and the other throws before it has changed anything.
class TapeReservation {
 public:
  // Throws unless every record can run, and its saved tensors are unchanged.
  TapeReservation(const std::shared_ptr<Record>& root, bool retains);
  TapeReservation(const TapeReservation&) = delete;
  TapeReservation& operator=(const TapeReservation&) = delete;
  // Cancels the reservation of those that have not run.
  ~TapeReservation();

  // In execution order. One that has run is null.
  const Records& records() const { return records_; }

  void end_record(size_t position) {
    const std::shared_ptr<Record> record = std::move(records_[position]);
    if (record->leaf) return;
    if (retains_) {
      --record->retaining_passes;
    } else if (record->retaining_passes == 0) {
      record->release();  // Else another thread still needs it, and it is freed with its results.
    }
  }

 private:
  Records records_;
  bool retains_;
};

}  // namespace backreel::detail
