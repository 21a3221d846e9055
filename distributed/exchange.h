#pragma once

#include <memory>

#include "buckets.h"
#include "pass_watcher.h"
#include "replica.h"

namespace backreel::detail {

// One averaging of a replica's gradients. The pass that it watches must be that of the weighted loss, so that
// the ranks need only add, in place. No parameter's gradient changes before `end`.
class Exchange final : public PassWatcher {
 public:
  // `has_work` is false for a rank whose loss is untracked.
  Exchange(const Checks& check, Replica& replica, bool has_work);

  // Collective. Without a pass, there are no records.
  void begin(const Records& records) override;
  void before_turn(size_t position, PendingGrads& pending) override;
  void end();

 private:
  struct Gradient {
    // The pass has finished it before this turn.
    int64_t turn = 0;
    bool is_in_pass = false;
    Tensor sum = {};
  };

  void find_turns(const Records& records);
  void send(const Bucket& bucket, PendingGrads* pending);
  Tensor own_term(size_t index, PendingGrads* pending);

  Checks check_;
  Replica& replica_;
  bool has_work_;
  std::vector<Gradient> gradients_;
  std::vector<int64_t> has_term_;
  std::vector<Bucket> buckets_;
  std::vector<int64_t> departures_;  // The turn before which each bucket is full.
  size_t sent_ = 0;
  std::unique_ptr<Group::Part> part_;  // From `begin` on.
};

}  // namespace backreel::detail
