#include "attention_block.h"

#include <cmath>

namespace lm {

AttentionBlock::AttentionBlock(const Config& config, br::DType dtype, br::Device device) : config_(config) {
  const auto matrix = [&](std::int64_t rows, double scale) {
    const br::Tensor values = br::randn({rows, config.width}, {.device = device});
    return (values * (scale / std::sqrt(static_cast<double>(config.width)))).to(dtype).set_requires_grad();
  };
  qkv_ = matrix(3 * config.width, 1);
  out_ = matrix(config.width, 0.5);
}

AttentionBlock::Cache AttentionBlock::new_cache(std::int64_t batch, std::int64_t capacity) const {
  const br::Shape shape{batch, capacity, config_.width / config_.head_width, config_.head_width};
  return {.keys = br::empty(shape, out_.options()),
          .values = br::empty(shape, out_.options()),
          .lengths = br::zeros({batch}, {.dtype = br::i64, .device = out_.device()})};
}

br::Tensor AttentionBlock::operator()(const br::Tensor& x, Cache* cache) const {
  const br::Tensors qkv =
      br::unbind(br::linear(x, qkv_).reshape({x.size(0), x.size(1), 3, -1, config_.head_width}), 2);
  br::Tensor positions = br::arange(x.size(1), {.device = x.device()});
  if (cache != nullptr) positions = positions + cache->lengths.unsqueeze(1);
  const br::Tensor q = br::rope(qkv[0], positions);
  br::Tensor k = br::rope(qkv[1], positions);
  br::Tensor v = qkv[2];

  br::AttentionOptions options{.causal = true, .window = config_.window};
  if (cache != nullptr) {
    br::append_to_cache(cache->keys, cache->values, k, v, cache->lengths);
    options.kv_lengths = cache->lengths.copy_(cache->lengths + static_cast<double>(x.size(1)));
    k = cache->keys;
    v = cache->values;
  }
  return br::linear(br::attention(q, k, v, options).reshape(x.shape()), out_);
}

}  // namespace lm
