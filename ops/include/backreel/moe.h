#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// What an expert applies between its two matrices.
enum class ExpertActivation {
  swiglu,        ///< silu(gate) * up.
  geglu,         ///< gelu(gate) * up, with the exact gelu.
  squared_relu,  ///< squared_relu(up). There is no gate.
};

/// The activation and the residual of `moe`.
struct MoeOptions {
  ExpertActivation activation = ExpertActivation::swiglu;  ///< What each expert applies.
  Tensor residual = {};                                    ///< [T, D], added to the result in its last pass.
};

/// A mixture-of-experts layer. Each token of `x` [T, D] goes through the K feed-forward networks that
/// `experts` [T, K] names, and their outputs are summed with `weights` [T, K], giving [T, D].
/// `gate_up` is [E, 2N, D], with the gate's N rows first, or [E, N, D] if there is no gate. `down` is
/// [E, D, N]. Either may be a transposed view. An expert of -1 adds nothing.
Tensor moe(const Tensor& x, const Tensor& experts, const Tensor& weights, const Tensor& gate_up,
           const Tensor& down, const MoeOptions& options = {});

}  // namespace backreel
