#pragma once

#include <backreel/backreel.h>

#include <optional>
#include <string>
#include <vector>

#include "attention_block.h"
#include "rwkv7_block.h"
#include "sizes.h"

// A language model that predicts the next byte. Each layer mixes a token with those before it, and then sends
// it to two of its experts. The simplest mixer, `shift`, sees just one token further back, through token_mix.
namespace lm {

namespace br = backreel;

constexpr std::int64_t kVocabulary = 256;

// All that a layer needs in order to continue a text. It has the members that its mixer uses.
struct LayerCache {
  br::Tensor token;             // The last one, for shift and rwkv7.
  br::Tensor heads;             // RWKV-7's state.
  AttentionBlock::Cache keyed;  // Attention's keys and values.
};
using Caches = std::vector<LayerCache>;

struct ForwardOptions {
  // From new_caches(), for use under NoGrad. The bytes continue those of the last call, and the caches are
  // updated in place.
  Caches* caches = nullptr;
  // Without caches: activation checkpointing. Backward recomputes each layer, which saves memory.
  bool recompute = false;
};

class Model {
 public:
  Model(const Size& size, br::DType dtype, br::Device device);

  // From bytes [batch, length] to f32 logits [batch, length, kVocabulary].
  br::Tensor logits(const br::Tensor& bytes, const ForwardOptions& options = {}) const;

  // Only attention's grow with `capacity`, which is the most bytes that a text will have.
  Caches new_caches(std::int64_t batch, std::int64_t capacity) const;

  // The `count` bytes that might follow a prompt, drawn one at a time. The prompt must not be empty.
  std::string sample(const std::string& prompt, int count) const;

  const br::Tensors& parameters() const { return parameters_; }
  const br::TensorMap& named_parameters() const { return named_parameters_; }
  // The parameters with weight decay, and those without.
  std::vector<br::ParameterGroup<br::AdamWOptions>> parameter_groups() const;
  br::Device device() const { return head_.device(); }

 private:
  struct Layer {
    br::Tensor mix_gain;
    // It has one of these three mixers.
    br::Tensor mu, mix;
    std::optional<Rwkv7Block> rwkv7;
    std::optional<AttentionBlock> attention;
    br::Tensor expert_gain, router, up, down;

    // Each returns x plus its own contribution. RWKV-7's first layer sets `v_first`, for the others.
    br::Tensor mix_tokens(const br::Tensor& x, br::Tensor& v_first, LayerCache* cache) const;
    br::Tensor moe(const br::Tensor& x) const;
  };

  Size size_;
  br::Tensors parameters_, decayed_, undecayed_;
  br::TensorMap named_parameters_;
  br::Tensor embedding_, final_gain_, head_;
  std::vector<Layer> layers_;
};

}  // namespace lm
