#pragma once

#include <backreel/backreel.h>

namespace lm {

namespace br = backreel;

// Causal self-attention with rotary positions. A token sees only `window` tokens, its own included, so a long
// text shows the model no distance that it was not trained on.
class AttentionBlock {
 public:
  struct Config {
    std::int64_t width, head_width, window;
  };

  // It is written in place.
  struct Cache {
    br::Tensor keys, values;  // [B, capacity, heads, head_width]
    br::Tensor lengths;       // [B], on the device, so that one captured step serves every position.
  };

  AttentionBlock(const Config& config, br::DType dtype, br::Device device);

  Cache new_cache(std::int64_t batch, std::int64_t capacity) const;

  // For x [B, T, width]. With a cache, which needs NoGrad, x continues the tokens in it.
  br::Tensor operator()(const br::Tensor& x, Cache* cache = nullptr) const;

  br::TensorMap parameters() const { return {{"qkv_proj.weight", qkv_}, {"o_proj.weight", out_}}; }

 private:
  Config config_;
  br::Tensor qkv_, out_;
};

}  // namespace lm
