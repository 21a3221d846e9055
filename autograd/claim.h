#pragma once

#include <mutex>

#include "autograd/tape.h"

namespace backreel::detail {

// While it is held, no pass starts, so no record that is not spent yet will be freed.
[[nodiscard]] std::unique_lock<ForkSafeMutex> lock_tapes();

// The records of one backward pass. It takes all of them or none, so of two threads that would free the same
// record, one runs its whole pass and the other throws before it has changed anything.
class Claim {
 public:
  // Throws unless every record can run, and would see what forward saw.
  Claim(const std::shared_ptr<Record>& root, bool retains);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  // Hands back those that have not run.
  ~Claim();

  // In the order of their turns. One that has run is null.
  const Records& records() const { return records_; }

  void end_turn(size_t position) {
    const std::shared_ptr<Record> record = std::move(records_[position]);
    if (record->leaf) return;
    if (retains_) {
      --record->retaining_passes;
    } else if (record->retaining_passes == 0) {
      record->release();  // Else another thread still needs it, and it goes with its results.
    }
  }

 private:
  void hand_back();

  Records records_;
  bool retains_;
};

}  // namespace backreel::detail
