#include "weights.h"

#include <algorithm>
#include <array>
#include <set>
#include <stdexcept>
#include <utility>

#include "examples/train_language_model/text.h"

namespace published {
namespace {

constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";

// The endings of Granite's published names, and of those that transformers 5 can also save.
constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kRenamed{
    {{"input_linear.weight", "experts.gate_up_proj"},
     {"output_linear.weight", "experts.down_proj"},
     {"router.layer.weight", "router.weight"}}};

std::string shape_text(const auto& sizes) {
  std::string text;
  for (const std::int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// f8 and integers would need their scales.
bool is_plain_float(const br::StoredTensor& stored) {
  return std::set<std::string>{"F16", "BF16", "F32", "F64"}.contains(stored.stored_dtype);
}

// As in transformers, a single file wins over shards.
std::filesystem::path weights_in(const std::filesystem::path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (std::filesystem::is_symlink(folder / name) || std::filesystem::exists(folder / name)) {
      return folder / name;
    }
  }
  throw std::runtime_error("'" + folder.string() +
                           "' has neither model.safetensors nor the model.safetensors.index.json that lists "
                           "shards. A pickle (.bin, .pt) or a GGUF file is not read");
}

}  // namespace

WeightFiles::WeightFiles(const std::filesystem::path& folder) : folder_(folder), file_(weights_in(folder)) {
  if (file_.tensors().empty()) fail("hold no tensor");
  for (const auto& [name, stored] : file_.tensors()) {
    if (is_plain_float(stored)) continue;
    fail("have " + name + " in " + stored.stored_dtype + ", but only F16, BF16, F32 and F64 are implemented");
  }
}

void WeightFiles::fail(const std::string& problem) const {
  throw std::runtime_error("the weights in '" + folder_.string() + "' " + problem);
}

std::string WeightFiles::stored_name(const std::string& name) const {
  if (file_.tensors().contains(name)) return name;
  for (const auto& [ending, renamed] : kRenamed) {
    if (!name.ends_with(ending)) continue;
    std::string other = name.substr(0, name.size() - ending.size()).append(renamed);
    if (file_.tensors().contains(other)) return other;
  }
  fail("lack " + name + ", which config.json calls for");
}

void WeightFiles::require_tied_head() const try {
  br::assert_equal(file_.load(kHead), file_.load(kEmbedding));
} catch (const br::OutOfMemory&) {
  throw;
} catch (const br::Error&) {
  fail("have an lm_head.weight that is not the embedding, but config.json sets tie_word_embeddings");
}

Model WeightFiles::load(const Config& config, br::DType dtype, br::Device device,
                        std::int64_t lora_rank) const {
  std::set<std::string> used;
  const WeightSource source = [&](const std::string& published_name, const br::Shape& shape) {
    const std::string& name = *used.insert(stored_name(published_name)).first;
    const std::vector<std::int64_t>& stored = file_.tensors().at(name).shape;
    if (!std::ranges::equal(stored, shape)) {
      fail("have " + name + " as " + shape_text(stored) + ", but config.json makes it " + shape_text(shape));
    }
    return file_.load(name, device).to(dtype);
  };
  Model model(config, source, lora_rank);
  for (const auto& [name, stored] : file_.tensors()) {
    // Old releases of transformers saved the frequencies, which follow from the config.
    if (used.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    if (name != kHead) fail("have " + name + ", for which config.json has no place");
    require_tied_head();
  }
  br::empty_cache(device);
  return model;
}

br::Tensor WeightFiles::load_embedding(br::Device device) const {
  for (const std::string name : {kEmbedding, "wte.weight", "transformer.wte.weight"}) {
    const auto found = file_.tensors().find(name);
    if (found == file_.tensors().end()) continue;
    const std::vector<std::int64_t>& shape = found->second.shape;
    if (shape.size() != 2) fail("have " + name + " as " + shape_text(shape) + ", which is no matrix");
    return file_.load(name, device);
  }
  fail(std::string("have no embedding named ") + kEmbedding + " or wte.weight");
}

double WeightFiles::count() const {
  double count = 0;
  for (const auto& [name, stored] : file_.tensors()) {
    count += static_cast<double>(stored.bytes) /
             static_cast<double>(br::element_size(stored.dtype.value_or(br::f32)));
  }
  return count;
}

br::DType WeightFiles::dtype() const {
  const auto bytes = [](const auto& entry) { return entry.second.bytes; };
  return std::ranges::max_element(file_.tensors(), {}, bytes)->second.dtype.value_or(br::f32);
}

std::uint64_t WeightFiles::hash() const {
  std::string hashes;
  for (const auto& [name, stored] : file_.tensors()) {
    const br::Tensor weight = file_.load(name);
    hashes += name + std::to_string(lm::hash_of({static_cast<const char*>(weight.raw_data()), stored.bytes}));
  }
  return lm::hash_of(hashes);
}

WeightSource weights_from(br::TensorMap tensors) {
  return [tensors = std::move(tensors)](const std::string& name, const br::Shape& shape) {
    const auto found = tensors.find(name);
    if (found == tensors.end() || found->second.shape() != shape) {
      throw std::invalid_argument("the weights lack " + name + " of the shape " + shape_text(shape));
    }
    return found->second.detach();
  };
}

WeightSource random_weights(const br::Options& options) {
  return [options](const std::string& name, const br::Shape& shape) {
    return name.ends_with("norm.weight") ? br::ones(shape, options) : br::randn(shape, options) * 0.02;
  };
}

}  // namespace published
