#pragma once

#include <backreel/rope.h>
#include <backreel/tensor.h>

#include <cstdint>

namespace backreel::reference {

/// As backreel::rope.
Tensor rope(const Tensor& x, const Tensor& positions, const RopeOptions& options = {});

/// What rope_backward() returns.
struct RopeGrads {
  /// @{ The gradients of x and of the frequencies, be they given or theta's.
  Tensor dx, dfrequencies;
  /// @}
};
/// The backward of rope(), where `dy` is the gradient of its result.
RopeGrads rope_backward(const Tensor& dy, const Tensor& x, const Tensor& positions,
                        const RopeOptions& options = {});

}  // namespace backreel::reference
