#include "budget.h"

#include <algorithm>
#include <iomanip>
#include <sstream>
#include <stdexcept>

#include "decoder.h"

namespace published {
namespace {

// The sizes in floating point, since a flag may make their products overflow.
struct Sizes {
  const Config& c;
  double width = c.width, layers = c.layers, hidden = c.hidden;
  double queries = 1.0 * c.heads * c.head_width, keys_and_values = 2.0 * c.kv_heads * c.head_width;
  double embedding = width * c.vocabulary;
  double mlp = 3 * hidden * width * std::max<std::int64_t>(c.experts, 1);

  // What one token needs in one layer. Backward needs the experts' inputs and outputs only with adapters.
  double expert_rows() const { return c.experts > 0 ? 2 * width * c.choices : 0; }
  double activations() const {
    return (4 * width) + (2 * queries) + keys_and_values + (3 * hidden * c.choices) + expert_rows();
  }
  double adapters(std::int64_t rank) const {
    const double of_mlp = ((2 * width) + (3 * hidden)) * std::max<std::int64_t>(c.experts, 1);
    return layers * rank * ((2 * width) + (2 * queries) + keys_and_values + of_mlp);
  }
};

// The allocator keeps freed blocks, and kernels have scratch memory.
double with_margin(double bytes) { return (1.1 * bytes) + 50e6; }

// AdamW has two moments in f32, and master weights for 16 bits.
double optimizer_bytes(br::DType dtype) { return br::element_size(dtype) == 2 ? 12 : 8; }

double trained_count(const Config& config, double weights, const Recipe& recipe) {
  return recipe.lora_rank > 0 ? Sizes{config}.adapters(recipe.lora_rank) : weights;
}

}  // namespace

double bytes_to_generate(const Config& config, double weights, br::DType dtype, std::int64_t prompt,
                         std::int64_t capacity) {
  const Sizes sizes{config};
  const double cache = sizes.layers * capacity * sizes.keys_and_values;
  return with_margin(br::element_size(dtype) *
                     (weights + cache + (std::min(prompt, Decoder::kChunk) * sizes.activations())));
}

double bytes_to_finetune(const Config& config, double weights, const Recipe& recipe, br::Device device,
                         bool recompute) {
  const Sizes sizes{config};
  const double trained = trained_count(config, weights, recipe);
  const double saving =
      sizeof(float) * (weights + (recipe.lora_rank > 0 ? trained + (2 * sizes.mlp) : sizes.embedding));
  if (device.is_cuda()) return with_margin(saving);

  const double element = br::element_size(recipe.dtype);
  const double kept = sizes.activations() - (recipe.lora_rank > 0 ? 0 : sizes.expert_rows());
  const double saved = sizes.layers * (recompute ? sizes.width : kept);
  const double activations = 1.0 * recipe.batch * recipe.length * (saved + (2 * sizes.activations()));
  const double training = (element * (weights + activations)) +
                          ((element + optimizer_bytes(recipe.dtype)) * trained) +
                          (sizeof(float) * sizes.embedding);
  return with_margin(std::max(training, saving));
}

double bytes_of_checkpoint(const Config& config, double weights, const Recipe& recipe) {
  return trained_count(config, weights, recipe) *
         (br::element_size(recipe.dtype) + optimizer_bytes(recipe.dtype));
}

bool fits_in_memory(double bytes) { return bytes <= br::available_host_memory(); }

void require_memory(double bytes, const std::string& advice) {
  if (fits_in_memory(bytes)) return;
  throw std::runtime_error("too little memory: this needs about " + gigabytes(bytes) + ", but " +
                           gigabytes(br::available_host_memory()) + " is available. " + advice);
}

std::string gigabytes(double bytes) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(bytes < 1e9 ? 2 : 1) << bytes / 1e9 << " GB";
  return text.str();
}

}  // namespace published
