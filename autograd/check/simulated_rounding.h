#pragma once

#include <unordered_set>

#include "core/tensor/storage_observer.h"

namespace backreel::detail {

// While one lives, the f64 results and gradients that this thread's ops make on the CPU are rounded to about
// the digits of a narrower dtype. Each sample rounds to another grid, so several of them show how far
// rounding can move a function: Monte Carlo arithmetic.
class SimulatedRounding : public StorageObserver {
 public:
  [[nodiscard]] SimulatedRounding(DType dtype, int sample);

  // A copy whose floats are rounded as the accumulator dtype would. As an op's input, it stands for the
  // roundings inside the op.
  Tensor perturbed(const Tensor& values);

  void made(const std::shared_ptr<Storage>& storage) override;
  // `record` asks this of each result, and backward of each gradient, before anything reads them.
  void asked_if_tracked(const Tensor& tensor) override;

 private:
  double rounded(double value, DType dtype) const;

  DType dtype_;
  double grid_scale_;
  std::unordered_set<const Storage*> unrounded_;
};

}  // namespace backreel::detail
