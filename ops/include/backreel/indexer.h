#pragma once

#include <backreel/tensor.h>

#include <cstdint>

namespace backreel {

/// The scores of DeepSeek-V3.2's indexer: for query t and key s, the sum over heads h of
/// weights[t, h] * relu(q[t, h] . k[s]). `q` is [B, T, H, D], `k` is [B, S, D] and `weights` is [B, T, H].
/// The result is f32, or f64 for f64, and [B, T, S, 1], as topk_selector() takes it.
Tensor indexer_scores(const Tensor& q, const Tensor& k, const Tensor& weights);

/// Exactly topk_selector() of indexer_scores(), without holding all the scores: i32 [B, T, 1, count].
Tensor indexer_topk(const Tensor& q, const Tensor& k, const Tensor& weights, const Tensor& starts,
                    const Tensor& ends, std::int64_t count);

}  // namespace backreel
