#pragma once

#include <filesystem>

#include "model.h"

namespace published {

// A model's safetensors files, which stay open. Errors name the shard or the tensor.
class WeightFiles {
 public:
  explicit WeightFiles(const std::filesystem::path& folder);

  // Throws for a tensor that is missing, extra, or not the float array that the config describes.
  Model load(const Config& config, br::DType dtype, br::Device device, std::int64_t lora_rank = 0) const;
  // The token embedding alone, which needs no config. GPT-2's names for it are known too.
  br::Tensor load_embedding(br::Device device) const;

  // These two come from the headers. The dtype is that of the largest tensor.
  double count() const;
  br::DType dtype() const;
  // Reads them all.
  std::uint64_t hash() const;

 private:
  [[noreturn]] void fail(const std::string& problem) const;
  std::string stored_name(const std::string& name) const;
  void require_tied_head() const;

  std::filesystem::path folder_;
  br::SafetensorsFile file_;
};

// Tensors in memory, by their published names. The model shares those that it need not stack.
WeightSource weights_from(br::TensorMap tensors);

// As before pretraining, for benchmarks.
WeightSource random_weights(const br::Options& options);

}  // namespace published
