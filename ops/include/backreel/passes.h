#pragma once

#include <backreel/attention.h>
#include <backreel/gmm.h>
#include <backreel/moe.h>
#include <backreel/nn.h>
#include <backreel/rwkv.h>

#include <cstdint>
#include <vector>

/// The forward and backward passes of the main ops as plain functions, for another framework's autograd. They
/// record nothing, and give the same bits as the tape. A forward pass returns the op's results, followed by
/// what its backward pass takes besides the op's arguments. That is undefined unless `keeps` is set.
namespace backreel::passes {

/// Marks the gradients to compute, in the order in which they are returned. The others are undefined.
using Needs = std::vector<bool>;

/// {da, db}, for a gmm() with no activation.
Tensors gmm_backward(const Tensor& dy, const Tensor& a, const Tensor& b, const Tensor& batch_sizes,
                     const GmmOptions& options, const Needs& needs);

/// {dx, dcache}, for token_shift_cached(). `dcache_out` may be undefined, and `dcache` is [sequences, D].
Tensors token_shift_backward(const Tensor& dy, const Tensor& dcache_out, const Tensor& cu_seqlens,
                             const Needs& needs);

/// {y, pre}: the second is [T * K, gate_up.size(1)], like x.
Tensors moe(const Tensor& x, const Tensor& experts, const Tensor& weights, const Tensor& gate_up,
            const Tensor& down, const MoeOptions& options, bool keeps);
/// {dx, dweights, dgate_up, ddown}. The residual's gradient is `dy`. A transposed matrix gets a transposed
/// one.
Tensors moe_backward(const Tensor& dy, const Tensor& pre, const Tensor& x, const Tensor& experts,
                     const Tensor& weights, const Tensor& gate_up, const Tensor& down,
                     const MoeOptions& options, const Needs& needs);

/// {y, statistics}: the second is [B, H, T, 2], in f32 or for f64 in f64. It is undefined if y or k is empty.
Tensors attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
                  bool keeps);
/// {dq, dk, dv}.
Tensors attention_backward(const Tensor& dy, const Tensor& y, const Tensor& statistics, const Tensor& q,
                           const Tensor& k, const Tensor& v, const AttentionOptions& options,
                           const Needs& needs);

/// {y, statistics}: the second is [B, T, H, 2], in f32 or for f64 in f64. It is undefined if y is empty.
Tensors sparse_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices,
                         const SparseAttentionOptions& options, bool keeps);
/// {dq, dk, dv}. With `folds_dv`, v is the first columns of k, and its gradient is added to dk in their
/// place.
Tensors sparse_attention_backward(const Tensor& dy, const Tensor& y, const Tensor& statistics,
                                  const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices,
                                  const SparseAttentionOptions& options, bool folds_dv, const Needs& needs);

/// How many tokens lie between two of the states that rwkv7() keeps.
inline constexpr std::int64_t kRwkv7Chunk = 32;
/// {y, state, chunk_states}: the last is like the state, with (B * T - 1) / #kRwkv7Chunk entries. It is
/// undefined unless T is above #kRwkv7Chunk.
Tensors rwkv7(const Tensor& r, const Tensor& w, const Tensor& k, const Tensor& v, const Tensor& a,
              const Tensor& b, const Rwkv7Options& options, bool keeps);
/// {dr, dw, dk, dv, da, db, dstate}. One of `dy` and `dstate_out` may be undefined.
Tensors rwkv7_backward(const Tensor& dy, const Tensor& dstate_out, const Tensor& chunk_states,
                       const Tensor& r, const Tensor& w, const Tensor& k, const Tensor& v, const Tensor& a,
                       const Tensor& b, const Rwkv7Options& options, const Needs& needs);

/// The rows of the weight's unscaled gradient below: `classes`, or a few more.
std::int64_t padded_classes(std::int64_t classes, DType dtype, bool is_on_gpu);
/// {loss, totals, unscaled dx, unscaled dweight}. A mean has the totals, f64 [2], whose quotient it is. A
/// mean or a sum forms the gradients that `needs` marks, in f32 or for f64 in f64.
Tensors linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                             const LossOptions& options, const Needs& needs);
/// {dx, dweight}, where `kept` is what followed the loss.
Tensors linear_cross_entropy_backward(const Tensor& dloss, const Tensors& kept, const Tensor& x,
                                      const Tensor& weight, const Tensor& targets, const LossOptions& options,
                                      const Needs& needs);

}  // namespace backreel::passes
