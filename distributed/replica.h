#pragma once

#include <optional>

#include "distributed/group.h"

namespace backreel::detail {

// One rank's copy of a model, as a DataParallel knows it.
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
  // Collective. Parameters can be frozen, or get another gradient dtype, at any time, so this compares them
  // again.
  Collectives& meet(const Checks& check);

 private:
  // The dtype of a parameter's gradient, if it is tracked.
  using Tracking = std::optional<DType>;

  void compare_parameters(const Checks& check);

  Communicator ranks_;
  Tensors parameters_;
  int64_t first_meeting_ = 0;  // Tells this model from others.
  std::vector<double> weights_;
  size_t bucket_bytes_ = 0;
  std::vector<Tracking> trackings_;
  std::vector<std::string> outlines_;  // Of the parameters, when they were tracked like that.
};

}  // namespace backreel::detail
