#pragma once

#include <optional>

#include "distributed/group.h"

namespace backreel::detail {

// One rank's copy of a model: the state behind a DataParallel.
class Replica : public std::enable_shared_from_this<Replica> {
 public:
  // Collective.
  Replica(const Checks& check, Communicator ranks, Tensors parameters, const DataParallelOptions& options);

  Group& group() const { return Group::of(ranks_); }
  const Tensors& parameters() const { return parameters_; }
  Device device() const { return parameters_[0].device(); }
  // Its share, over the sum of all.
  double weight() const { return weights_[ranks_.rank()]; }
  size_t bucket_bytes() const { return bucket_bytes_; }

  // Collective.
  void set_share(const Checks& check, double share);
  // Collective. It compares the parameters again, since requires_grad and gradient dtypes can change.
  Collectives& begin_collective(const Checks& check);

 private:
  // The dtype of a parameter's gradient, if it is tracked.
  using GradDType = std::optional<DType>;

  void compare_parameters(const Checks& check);

  Communicator ranks_;
  Tensors parameters_;
  int64_t first_call_ = 0;  // Tells this model from others.
  std::vector<double> weights_;
  size_t bucket_bytes_ = 0;
  std::vector<GradDType> grad_dtypes_;
  std::vector<std::string> signatures_;  // Cached: one is rebuilt when its `grad_dtypes_` entry changes.
};

}  // namespace backreel::detail
