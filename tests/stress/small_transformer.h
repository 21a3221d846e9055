#pragma once

#include "tests/support/testing.h"

namespace backreel::testing {

// One layer of a transformer with a tied head, which learns to repeat its tokens.
class SmallTransformer {
 public:
  static constexpr int64_t kVocabulary = 16;

  explicit SmallTransformer(const Options& options, double dropout_rate = 0)
      : options_(options), dropout_rate_(dropout_rate) {}

  Tensors parameters() const { return {table_, gain_, bias_, qkv_, gate_up_}; }

  // For ids [sequences, length].
  Tensor loss(const Tensor& ids, const Tensor& cu_seqlens = {}) const {
    const Tensor x = checkpoint([this](const Tensors& in) { return layer(in[0], in[1]); },
                                {embedding(ids, table_), cu_seqlens})
                         .reshape({-1, kWidth});
    const Tensor targets = ids.reshape({-1});
    return linear_cross_entropy(x, table_, targets).to(f32) + (0.01 * penalty(x, targets).to(f32));
  }

 private:
  static constexpr int64_t kHeads = 2, kHeadWidth = 16, kWidth = kHeads * kHeadWidth;

  Tensor layer(const Tensor& x, const Tensor& cu_seqlens) const {
    const Shape heads{x.size(0), x.size(1), -1, kHeadWidth};
    const Tensors qkv = split(linear(layer_norm(x, gain_, bias_), qkv_).reshape(heads), {kHeads, 1, 1}, 2);
    const Tensor positions = arange(x.size(1), {.device = x.device()});
    const Tensor mixed = attention(rope(qkv[0], positions), rope(normalize(qkv[1], -1), positions), qkv[2],
                                   {.causal = true, .window = 5, .cu_seqlens = cu_seqlens});
    const Tensor hidden = dropout(group_norm(mixed.reshape(x.shape()), kHeads, {}), dropout_rate_);
    const Tensors halves = unbind(linear(hidden, gate_up_).reshape({x.size(0), x.size(1), 2, kWidth}), 2);
    return x + (0.1 * swiglu(halves[0], halves[1]));
  }

  // It means nothing, but takes the ops that the layer has no use for.
  static Tensor penalty(const Tensor& x, const Tensor& targets) {
    const Tensor ranked = sort(bincount(targets, kVocabulary, rsqrt(norm(x, 1) + 1))).values;
    const Tensor spread = amax(softplus(tril(x)), 0) - amin(gelu_tanh(triu(x)), 0);
    const Tensor key = normalize(x.reshape({1, -1, kHeads, kHeadWidth}), -1);
    const Tensor recalled = rwkv7(key, -sigmoid(key), key, key, -key, key).y;
    return mean(pow(0.5, ranked.unsqueeze(1) + spread), {0, 1}) + mean(recalled);
  }

  Tensor weights(const Shape& shape) const { return leaf(0.2 * randn(shape, options_)); }

  Options options_;
  double dropout_rate_;
  Tensor table_ = weights({kVocabulary, kWidth});
  Tensor gain_ = leaf(ones({kWidth}, options_)), bias_ = weights({kWidth});
  Tensor qkv_ = weights({(kHeads + 2) * kHeadWidth, kWidth}), gate_up_ = weights({2 * kWidth, kWidth});
};

}  // namespace backreel::testing
