#pragma once

#include <memory>
#include <unordered_map>

#include "autograd/pass.h"
#include "distributed/buckets.h"
#include "distributed/replica.h"

namespace backreel::detail {

// One bucketed all-reduce of a replica's gradients, overlapped with backward, like the Reducer of PyTorch's
// DDP. No parameter's gradient changes before `end`.
class Reducer final : public BackwardHook {
 public:
  // The pass's gradients come scaled by `loss_scale`. Where that is the rank's weight, they are all-reduced
  // in place, with no scaling kernel. `has_work` is false for an untracked loss.
  Reducer(const Checks& check, Replica& replica, double loss_scale, bool has_work);

  // Collective. Without a pass, there are no records.
  void begin(const Records& records) override;
  void before_record(size_t position, PendingGrads& pending) override;
  void end();

 private:
  struct Gradient {
    // It is ready before the record at this position runs.
    int64_t ready_at = 0;
    bool is_in_pass = false;
    int64_t terms = 0;  // The maximum over ranks: 1 for this pass, plus up to 2 for earlier ones.
    Tensor sum = {};
  };

  void find_ready_positions(const Records& records);
  void check_has_no_grad(size_t index) const;
  DType accumulation_dtype(size_t index) const;
  void send(const Bucket& bucket, PendingGrads* pending);
  Tensor local_grad(size_t index, PendingGrads* pending);

  Checks check_;
  Replica& replica_;
  double loss_scale_;
  bool has_work_;
  std::vector<Gradient> gradients_;
  std::unordered_map<size_t, Edge> other_leaves_;  // By position in the pass.
  std::vector<int64_t> has_term_;
  std::vector<Bucket> buckets_;
  std::vector<int64_t> bucket_ready_at_;
  size_t sent_ = 0;
  std::unique_ptr<Group::CollectiveScope> scope_;  // From `begin` on.
};

}  // namespace backreel::detail
