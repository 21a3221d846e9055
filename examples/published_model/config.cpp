#include "config.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numbers>
#include <stdexcept>

#include "json_file.h"

// A setting that is left out has the default that transformers gives it.
namespace published {
namespace {

// Far above any published model, and low enough that no product of three sizes overflows.
constexpr std::int64_t kMaxSize = 1 << 20;
constexpr std::int64_t kMaxTokens = std::numeric_limits<std::int32_t>::max();

std::int64_t size_or(const Setting& setting, std::int64_t fallback, std::int64_t most = kMaxSize) {
  return setting.is_set() ? setting.integer(1, most) : fallback;
}

double positive(const Setting& setting) {
  if (setting.number() < 1e-30 || setting.number() > 1e30) setting.refuse("it must be from 1e-30 to 1e30");
  return setting.number();
}

double positive_or(const Setting& setting, double fallback) {
  return setting.is_set() ? positive(setting) : fallback;
}

std::vector<std::int64_t> tokens_of(const Setting& one_or_list) {
  if (!one_or_list.is_set()) return {};
  std::vector<std::int64_t> tokens;
  for (const Setting& token : one_or_list.is_list() ? one_or_list.items() : std::vector{one_or_list}) {
    tokens.push_back(token.integer(0, kMaxTokens));
  }
  return tokens;
}

void read_sizes(const JsonFile& file, Config& config) {
  config.vocabulary = size_or(file["vocab_size"], 32000, kMaxTokens);
  config.width = size_or(file["hidden_size"], 4096);
  config.hidden = size_or(file["intermediate_size"], 11008);
  config.layers = size_or(file["num_hidden_layers"], 32);
  config.max_length = size_or(file["max_position_embeddings"], 2048, kMaxTokens);
  config.heads = size_or(file["num_attention_heads"], 32);
  config.kv_heads = size_or(file["num_key_value_heads"], config.heads);
  if (config.heads % config.kv_heads != 0) {
    file["num_key_value_heads"].refuse("it must divide num_attention_heads");
  }
  config.head_width = size_or(file["head_dim"], config.width / config.heads);
  if (config.head_width == 0 || config.head_width % 2 != 0) {
    file["head_dim"].fail("comes to " + std::to_string(config.head_width) + ", but must be even and above 0");
  }
}

// Llama 3 slows the pairs that turn few times in the original context, keeps those that turn often, and
// blends between the two.
void scale_like_llama3(const Setting& rope, Config& config) {
  const double factor = positive(rope["factor"]);
  const double few = positive(rope["low_freq_factor"]);
  const double many = positive(rope["high_freq_factor"]);
  if (many <= few) rope["high_freq_factor"].refuse("it must be above low_freq_factor");
  const std::int64_t context =
      size_or(rope["original_max_position_embeddings"], config.max_length, kMaxTokens);
  for (double& frequency : config.rope_frequencies) {
    const double turns = frequency * static_cast<double>(context) / (2 * std::numbers::pi);
    frequency = std::lerp(frequency / factor, frequency, std::clamp((turns - few) / (many - few), 0.0, 1.0));
  }
}

// transformers 5 saves rope_theta and rope_scaling together, as rope_parameters.
void read_rope(const JsonFile& file, Config& config) {
  const Setting old_form = file["rope_scaling"];
  const Setting new_form = file["rope_parameters"];
  if (old_form.is_set() && new_form.is_set()) old_form.fail("and rope_parameters must not both be given");
  const Setting rope = old_form.is_set() ? old_form : new_form;
  file["rope_interleaved"].require("false");
  for (const Setting& part : {file["partial_rotary_factor"], rope["partial_rotary_factor"]}) {
    part.require("1");
  }

  const double theta = positive_or(rope["rope_theta"], positive_or(file["rope_theta"], 10000));
  config.rope_frequencies = rope_frequencies(theta, config.head_width);
  const std::string type = rope["rope_type"].string_or(rope["type"].string_or("default"));
  if (type == "llama3") {
    scale_like_llama3(rope, config);
  } else if (type == "linear") {
    for (double& frequency : config.rope_frequencies) frequency /= positive(rope["factor"]);
  } else if (type != "default") {
    rope[rope["rope_type"].is_set() ? "rope_type" : "type"].refuse(
        "only default, linear and llama3 are implemented");
  }
}

void read_granite(const JsonFile& file, Purpose purpose, Config& config) {
  config.experts = size_or(file["num_local_experts"], 8);
  config.choices = size_or(file["num_experts_per_tok"], 2);
  if (config.choices > config.experts) file["num_experts_per_tok"].fail("must not exceed num_local_experts");
  config.attention_scale = positive_or(file["attention_multiplier"], 1);
  config.embedding_multiplier = positive_or(file["embedding_multiplier"], 1);
  config.residual_multiplier = positive_or(file["residual_multiplier"], 1);
  config.logits_scaling = positive_or(file["logits_scaling"], 1);
  const bool weighs_balance = file["router_aux_loss_coef"].number_or(0.001) != 0;
  if (file["output_router_logits"].boolean_or(false) && weighs_balance && purpose == Purpose::training) {
    file["output_router_logits"].refuse("the load-balancing loss that it adds is not implemented");
  }
}

// The tokenizer adds the BOS, and flags choose the length and how to sample.
void read_generation_config(const JsonFile& file, Config& config) {
  if (file["eos_token_id"].is_set()) config.eos_tokens = tokens_of(file["eos_token_id"]);
  for (const char* key : {"_from_model_config", "transformers_version", "use_cache", "cache_implementation",
                          "output_attentions", "output_hidden_states", "bos_token_id", "pad_token_id",
                          "max_length", "max_new_tokens", "do_sample", "temperature", "top_k", "top_p"}) {
    file[key].ignore();
  }
  for (const char* key : {"num_beams", "repetition_penalty"}) file[key].require("1");
  file.check_all_read();
}

}  // namespace

std::vector<double> rope_frequencies(double theta, std::int64_t head_width) {
  std::vector<double> frequencies;
  for (std::int64_t feature = 0; feature < head_width; feature += 2) {
    frequencies.push_back(std::pow(theta, -static_cast<double>(feature) / static_cast<double>(head_width)));
  }
  return frequencies;
}

Config read_config(const std::filesystem::path& folder, Purpose purpose) {
  if (!std::filesystem::is_directory(folder)) {
    throw std::runtime_error("'" + folder.string() +
                             "' is not a folder. Name the one that holds config.json");
  }
  const JsonFile file(folder / "config.json");
  const std::string type = file["model_type"].string();
  const std::map<std::string, std::string> architectures{{"llama", "LlamaForCausalLM"},
                                                         {"granitemoe", "GraniteMoeForCausalLM"}};
  if (!architectures.contains(type)) file["model_type"].refuse("only llama and granitemoe are implemented");
  for (const Setting& name : file["architectures"].items()) name.require('"' + architectures.at(type) + '"');

  Config config;
  read_sizes(file, config);
  read_rope(file, config);
  if (type == "granitemoe") read_granite(file, purpose, config);
  config.mlp_bias = type == "llama" && file["mlp_bias"].boolean_or(false);
  config.attention_bias = file["attention_bias"].boolean_or(false);
  config.tied_head = file["tie_word_embeddings"].boolean_or(false);
  config.norm_eps = positive_or(file["rms_norm_eps"], 1e-6);
  config.eos_tokens = tokens_of(file["eos_token_id"]);
  if (const Setting pad = file["pad_token_id"]; pad.is_set()) {
    // A negative one counts from the end.
    config.pad_token =
        (pad.integer(-config.vocabulary, config.vocabulary - 1) + config.vocabulary) % config.vocabulary;
  }
  file["hidden_act"].require(R"("silu")");
  if (file["attention_dropout"].number_or(0) != 0 && purpose == Purpose::training) {
    file["attention_dropout"].refuse(
        "training with it is not implemented. Set it to 0 in a copy of the model");
  }
  // None of these changes a result. The weights themselves say what dtype they have.
  for (const char* key : {"_name_or_path", "_attn_implementation_autoset", "transformers_version",
                          "transformers.js_config", "is_llama_config", "torch_dtype", "dtype", "use_cache",
                          "initializer_range", "pretraining_tp", "bos_token_id"}) {
    file[key].ignore();
  }
  file.check_all_read();

  const std::filesystem::path generation = folder / "generation_config.json";
  if (purpose == Purpose::generation && std::filesystem::exists(generation)) {
    read_generation_config(JsonFile(generation), config);
  }
  return config;
}

}  // namespace published
