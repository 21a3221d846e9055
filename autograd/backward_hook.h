#pragma once

#include "autograd/pass.h"

namespace backreel::detail {

// Callbacks from a backward pass. If a hook takes a leaf's gradient out of the pass, that leaf is skipped.
class BackwardHook {
 public:
  virtual ~BackwardHook() = default;

  // The pass has been checked, and will run these records in this order.
  virtual void begin(const Records& records) = 0;
  virtual void before_record(size_t position, PendingGrads& pending) = 0;
};

// The result must be tracked, and `grad_output` must have its shape, dtype and device.
void run_backward(const Tensor& result, const Tensor& grad_output, const BackwardOptions& options,
                  BackwardHook* hook = nullptr);

}  // namespace backreel::detail
