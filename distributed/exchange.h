#pragma once

#include <memory>
#include <unordered_map>

#include "autograd/pass_watcher.h"
#include "distributed/buckets.h"
#include "distributed/replica.h"

namespace backreel::detail {

// One averaging of a replica's gradients. No parameter's gradient changes before `end`.
class Exchange final : public PassWatcher {
 public:
  // `seed` is the factor by which the pass's gradients come scaled. Where that is the rank's weight, the
  // ranks add them up in place, and no kernel of ours touches them. `has_work` is false for an untracked
  // loss.
  Exchange(const Checks& check, Replica& replica, double seed, bool has_work);

  // Collective. Without a pass, there are no records.
  void begin(const Records& records) override;
  void before_turn(size_t position, PendingGrads& pending) override;
  void end();

 private:
  struct Gradient {
    // The pass has finished it before this turn.
    int64_t turn = 0;
    bool is_in_pass = false;
    int64_t terms = 0;  // The most on any rank, of this pass and earlier ones. Two of those stand for more.
    Tensor sum = {};
  };

  void find_turns(const Records& records);
  void check_left_alone(size_t index) const;
  DType accumulation_dtype(size_t index) const;
  void send(const Bucket& bucket, PendingGrads* pending);
  Tensor own_term(size_t index, PendingGrads* pending);

  Checks check_;
  Replica& replica_;
  double seed_;
  bool has_work_;
  std::vector<Gradient> gradients_;
  std::unordered_map<size_t, Edge> other_leaves_;  // By their turns.
  std::vector<int64_t> has_term_;
  std::vector<Bucket> buckets_;
  std::vector<int64_t> departures_;  // The turn before which each bucket is full.
  size_t sent_ = 0;
  std::unique_ptr<Group::Part> part_;  // From `begin` on.
};

}  // namespace backreel::detail
