#pragma once

#include <backreel/tensor.h>

#include <string_view>

namespace backreel {

/// What `gmm` applies to its result: nothing, or the elementwise op of that name.
enum class Activation { none, relu, squared_relu };

/// The layout, precision and epilogue of `gmm`.
struct GmmOptions {
  bool trans_b = false;     ///< b is [G, N, K], not [G, K, N].
  bool allow_tf32 = false;  ///< Permits, but does not require, rounding f32 inputs to TF32.
  /// Bit-identical to calling the op afterwards. The "cpu" and "hopper" kernels can fuse it into their
  /// epilogues.
  Activation activation = Activation::none;
};

/// Grouped matmul (grouped GEMM). The rows of `a` [M, K] are split into G consecutive groups of `batch_sizes`
/// rows, and group g is multiplied by `b[g]` [K, N], giving [M, N]. Groups may be empty, and no size needs to
/// be aligned.
Tensor gmm(const Tensor& a, const Tensor& b, const Tensor& batch_sizes, const GmmOptions& options = {});

/// The kernel that this call to `gmm` would run for its forward pass: "cpu", "plain", "portable" or
/// "hopper". It follows from the device, dtype, options, shapes, strides and alignment, never from a value in
/// device memory. Later releases may add names.
std::string_view gmm_kernel_name(const Tensor& a, const Tensor& b, const Tensor& batch_sizes,
                                 const GmmOptions& options = {});

}  // namespace backreel
