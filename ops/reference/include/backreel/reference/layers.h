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

/// As backreel::layer_norm.
Tensor layer_norm(const Tensor& x, const Tensor& gain, const Tensor& bias = {}, double eps = 1e-5);
/// As backreel::group_norm.
Tensor group_norm(const Tensor& x, std::int64_t groups, const Tensor& gain, const Tensor& bias = {},
                  double eps = 1e-5);

/// What layer_norm_backward() and group_norm_backward() return.
struct NormGrads {
  /// @{ The gradients of x, the gain and the bias.
  Tensor dx, dgain, dbias;
  /// @}
};
/// The backward of layer_norm(), where `dy` is the gradient of its result.
NormGrads layer_norm_backward(const Tensor& dy, const Tensor& x, const Tensor& gain, double eps = 1e-5);
/// The backward of group_norm().
NormGrads group_norm_backward(const Tensor& dy, const Tensor& x, std::int64_t groups, const Tensor& gain,
                              double eps = 1e-5);

}  // namespace backreel::reference
