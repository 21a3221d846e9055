#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace published {

// A model's config.json. Llama is the case without experts, in which the multipliers are 1.
struct Config {
  std::int64_t vocabulary = 0, width = 0, layers = 0, max_length = 0;
  std::int64_t heads = 0, kv_heads = 0, head_width = 0;
  std::int64_t hidden = 0;                // Of the MLP, or of one expert.
  std::int64_t experts = 0, choices = 1;  // Of a layer, and of a token.
  bool attention_bias = false, mlp_bias = false, tied_head = false;
  double norm_eps = 1e-6;
  std::vector<double> rope_frequencies = {};  // In radians a position, for each pair of a head's features.
  std::optional<double> attention_scale = {};
  double embedding_multiplier = 1, residual_multiplier = 1, logits_scaling = 1;
  std::optional<std::int64_t> pad_token = {};
  std::vector<std::int64_t> eos_tokens = {};
};

// Dropout matters only to training, and generation_config.json only to generation.
enum class Purpose { generation, training };

// Throws for a setting that is unknown, out of range or not implemented, and names it.
Config read_config(const std::filesystem::path& folder, Purpose purpose);

// Those of RoPE without scaling.
std::vector<double> rope_frequencies(double theta, std::int64_t head_width);

}  // namespace published
