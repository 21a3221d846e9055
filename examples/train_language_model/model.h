#pragma once

#include <backreel/backreel.h>

#include <string>
#include <vector>

#include "sizes.h"

// A language model that predicts the next byte. It has no attention: each layer sees one token further back
// through token_mix, and then sends every token to two of its experts.
namespace lm {

namespace br = backreel;

constexpr std::int64_t kVocabulary = 256;

struct ForwardOptions {
  // Each layer's last token: all that the model needs in order to continue a text. With them the bytes
  // continue those of the last call; start with an empty list.
  br::Tensors* caches = nullptr;
  // Without caches: activation checkpointing. Backward recomputes each layer, which saves memory.
  bool recompute = false;
};

class Model {
 public:
  Model(const Size& size, br::DType dtype, br::Device device);

  // From bytes [batch, length] to f32 logits [batch, length, kVocabulary].
  br::Tensor logits(const br::Tensor& bytes, const ForwardOptions& options = {}) const;

  // The `count` bytes that might follow a prompt, drawn one at a time. The prompt must not be empty.
  std::string sample(const std::string& prompt, int count) const;

  const br::Tensors& parameters() const { return parameters_; }
  const br::TensorMap& named_parameters() const { return named_parameters_; }
  br::Device device() const { return head_.device(); }

 private:
  struct Layer {
    br::Tensor mix_gain, mu, mix;
    br::Tensor expert_gain, router, up, down;

    // Each returns x plus its own contribution.
    br::Tensor mix_tokens(const br::Tensor& x, br::Tensor* cache) const;
    br::Tensor moe(const br::Tensor& x) const;
  };

  br::Tensors parameters_;
  br::TensorMap named_parameters_;
  br::Tensor embedding_, final_gain_, head_;
  std::vector<Layer> layers_;
};

}  // namespace lm
