#pragma once

#include <backreel/tensor.h>

/// @file
/// The stages of RWKV-7's block before and after rwkv7(), each fused into one pass. Their data are all
/// [B, T, H, K]. Their weights are [H, K], have the names that the authors' code gives them, and may be f32
/// with 16-bit data.
namespace backreel {

/// What the block's linear and low-rank maps give, before any activation.
struct Rwkv7Projections {
  Tensor w;     ///< The logits of the decay.
  Tensor k;     ///< The key.
  Tensor v;     ///< The value.
  Tensor rate;  ///< The logits of the in-context learning rate.
  /// @{ The first layer's value, and the logits of its share. The first layer itself passes neither.
  Tensor v_first = {}, v_share = {};
  /// @}
};

/// What rwkv7_inputs() returns.
struct Rwkv7Inputs {
  /// @{ The argument of rwkv7() that has this name.
  Tensor w, k, v, a, b;
  /// @}
};

/// The arguments of rwkv7() that follow r. With rate = sigmoid(x.rate), and kappa = normalize(x.k * k_k, -1):
///
///     w = -exp(-0.5) * sigmoid(x.w)
///     k = x.k * (1 + (rate - 1) * k_a)
///     v = x.v + (x.v_first - x.v) * sigmoid(x.v_share)
///     a = -kappa
///     b = kappa * rate
Rwkv7Inputs rwkv7_inputs(const Rwkv7Projections& x, const Tensor& k_k, const Tensor& k_a);

/// The weights of rwkv7_output().
struct Rwkv7OutputWeights {
  /// @{ Of the norm.
  Tensor gain, bias;
  /// @}
  Tensor r_k;  ///< Of the bonus.
};

/// Takes the y that rwkv7() gave for r, k and v to the input of the block's last projection. Each head has
/// its own norm and bonus. The default `eps` is RWKV-7's for heads of 64.
///
///     (layer_norm(y, {}, {}, eps) * gain + bias + sum(r * k * r_k, -1, true) * v) * gate
Tensor rwkv7_output(const Tensor& y, const Tensor& r, const Tensor& k, const Tensor& v, const Tensor& gate,
                    const Rwkv7OutputWeights& weights, double eps = 64e-5);

}  // namespace backreel
