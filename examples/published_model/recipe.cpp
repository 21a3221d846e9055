#include "recipe.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "examples/train_language_model/text.h"

namespace published {
namespace {

std::string hash_text(const br::Tensor& tokens) {
  const std::string_view bytes(static_cast<const char*>(tokens.raw_data()),
                               tokens.numel() * sizeof(std::int32_t));
  return std::to_string(lm::hash_of(bytes));
}

}  // namespace

Recipe recipe_for(const FinetuneFlags& flags, const Corpus& corpus, br::Device device) {
  // More passes over a short text would only memorise it.
  const std::int64_t three_passes = (3 * corpus.training.numel() / (flags.batch * corpus.length)) + 1;
  return {.steps = flags.steps.value_or(std::min<std::int64_t>(three_passes, 100)),
          .batch = flags.batch,
          .length = corpus.length,
          .lora_rank = flags.lora_rank,
          .lr = flags.lr.value_or(flags.lora_rank > 0 ? 5e-4 : 5e-5),
          .dtype = flags.dtype.value_or(device.is_cuda() ? br::bf16 : br::f32),
          .seed = flags.seed};
}

br::Metadata fingerprint_of(const Recipe& recipe, const Corpus& corpus, const WeightFiles& weights) {
  std::array<char, 32> lr{};
  std::to_chars(lr.data(), lr.data() + lr.size(), recipe.lr);
  return {{"--steps", std::to_string(recipe.steps)},
          {"--batch", std::to_string(recipe.batch)},
          {"--length", std::to_string(recipe.length)},
          {"--lora", std::to_string(recipe.lora_rank)},
          {"--lr", lr.data()},
          {"--dtype", std::string(br::dtype_name(recipe.dtype))},
          {"--seed", std::to_string(recipe.seed)},
          {"text", hash_text(corpus.training) + " " + hash_text(corpus.held_out)},
          {"model", std::to_string(weights.hash())}};
}

}  // namespace published
