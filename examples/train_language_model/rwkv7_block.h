#pragma once

#include <backreel/backreel.h>

#include <string>

namespace lm {

namespace br = backreel;

// The time-mixing block of RWKV-7 (Peng et al., 2025). It needs only its two files.
//
// Its parameters have the names and layouts of those in flash-linear-attention's RWKV7Attention, except that
// `mu` stacks x_r, x_w, x_k, x_v, x_a and x_g, and that k_k, k_a and g_norm's are [heads, head_width].
class Rwkv7Block {
 public:
  struct Config {
    std::int64_t width, head_width = 64;
    std::int64_t layer = 0, layers = 1;  // The initial weights depend on the depth.
  };

  // All that the block remembers of each sequence. Undefined tensors stand for zeros.
  struct State {
    br::Tensor token = {};  // [sequences, width]
    br::Tensor heads = {};  // [sequences, heads, head_width, head_width]
  };

  struct Context {
    br::Tensor v_first = {};  // From the first layer's result. That layer itself takes none.
    br::Tensor cu_seqlens = {};
    State state = {};
  };

  struct Result {
    br::Tensor y;
    br::Tensor v_first;  // [B, T, heads, head_width]
    State state;
  };

  Rwkv7Block(const Config& config, br::DType dtype, br::Device device);

  // For x [B, T, width].
  Result operator()(const br::Tensor& x, const Context& context) const;

  const br::TensorMap& parameters() const { return parameters_; }

  // RWKV-7 decays only its large matrices.
  static bool takes_weight_decay(const std::string& name) { return name.ends_with("_proj.weight"); }

 private:
  Config config_;
  br::TensorMap parameters_;
};

}  // namespace lm
