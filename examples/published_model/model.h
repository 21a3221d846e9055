#pragma once

#include <backreel/backreel.h>

#include <functional>
#include <string>
#include <vector>

#include "config.h"

// Llama and Granite's mixture of experts, which differ only in their MLP and in four multipliers.
namespace published {

namespace br = backreel;

// Gives the weight with this published name and shape, or throws. All have one dtype and device.
using WeightSource = std::function<br::Tensor(const std::string& name, const br::Shape& shape)>;

// The keys and values of one sequence so far.
struct Cache {
  br::Tensors keys, values;  // For each layer, [1, capacity, kv_heads, head_width].
  br::Tensor length;         // i64 [1]. It lives on the device, so that one graph serves every position.
};

class Model {
 public:
  // With a rank, the layers' matrices get LoRA adapters, which are then the only parameters.
  Model(Config config, const WeightSource& source, std::int64_t lora_rank = 0);

  // The mean loss of predicting `targets` from `tokens`, both [batch, length]. To `recompute` is activation
  // checkpointing: backward runs each layer again.
  br::Tensor loss(const br::Tensor& tokens, const br::Tensor& targets, bool recompute = false) const;

  Cache new_cache(std::int64_t capacity) const;
  // Appends tokens [1, length] to the cache, and gives the logits [vocabulary] of the one that follows them.
  br::Tensor next_logits(const br::Tensor& tokens, Cache& cache) const;

  // What training changes. Projections that share an input are one matrix here.
  const br::TensorMap& parameters() const { return parameters_; }
  // Views of the weights, with their published names and shapes. They leave out adapters until the merge.
  const br::TensorMap& weights() const { return weights_; }
  // Adds each adapter's product to its weight, and drops the adapter.
  void merge_adapters();

  const Config& config() const { return config_; }
  br::Device device() const { return embedding_.device(); }

 private:
  // A weight is [out, in], or [experts, out, in]. Its adapter adds lora_b times lora_a to it.
  struct Linear {
    br::Tensor weight, bias = {}, lora_a = {}, lora_b = {};

    br::Tensor operator()(const br::Tensor& x, const br::Tensor& residual = {}) const;
    // With the adapter, on rows that are sorted by expert.
    br::Tensor by_expert(const br::Tensor& rows, const br::Routing& routing) const;
  };
  struct Layer {
    br::Tensor attention_gain, mlp_gain, router;
    Linear qkv, out, gate_up, down;
  };
  class Loader;

  // Each returns x [batch, length, width] plus its own contribution.
  br::Tensor attend(std::size_t index, const br::Tensor& x, const br::Tensor& positions,
                    const Cache* cache) const;
  br::Tensor feed_forward(const Layer& layer, const br::Tensor& x) const;

  br::Tensor embed(const br::Tensor& tokens) const;
  br::Tensor norm(const br::Tensor& x, const br::Tensor& gain) const;
  br::Tensor final_norm(const br::Tensor& x) const;

  Config config_;
  br::TensorMap parameters_, weights_;
  br::Tensor embedding_, final_gain_, head_;
  std::vector<Layer> layers_;
  br::RopeOptions rope_;
};

}  // namespace published
