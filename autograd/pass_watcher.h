#pragma once

#include "autograd/pass.h"

namespace backreel::detail {

// Follows a backward pass. It may take a leaf's gradient out of the pass, which then leaves that leaf alone.
class PassWatcher {
 public:
  virtual ~PassWatcher() = default;

  // The pass has been checked, and these records will take their turns in this order.
  virtual void begin(const Records& records) = 0;
  virtual void before_turn(size_t position, PendingGrads& pending) = 0;
};

// The result must be tracked, and `grad_output` must be like it.
void run_pass(const Tensor& result, const Tensor& grad_output, const BackwardOptions& options,
              PassWatcher* watcher = nullptr);

}  // namespace backreel::detail
