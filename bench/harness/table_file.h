#pragma once

#include <backreel/files.h>

#include <stdexcept>

#include "bench/harness/format.h"

namespace bench {

// The variant whose data is the table itself.
inline constexpr const char* kTableVariant = "table";

// The largest matrix of floats in a safetensors file. In a language model that is the embedding.
class TableFile {
 public:
  explicit TableFile(const std::string& path) : file_(path) {
    std::uint64_t largest = 0;
    for (const auto& [name, entry] : file_.tensors()) {
      const bool is_float = entry.dtype == br::bf16 || entry.dtype == br::f16 || entry.dtype == br::f32;
      if (!is_float || entry.shape.size() != 2 || entry.bytes <= largest) continue;
      largest = entry.bytes;
      name_ = name;
    }
    if (largest > 0) return;
    throw std::invalid_argument(
        text("--table needs a matrix of bf16, f16 or f32, but '", path, "' has none"));
  }

  Sizes shape() const { return file_.tensors().at(name_).shape; }
  br::DType dtype() const { return file_.tensors().at(name_).dtype.value_or(br::f32); }
  br::Tensor load(br::Device device) const { return file_.load(name_, device); }

 private:
  br::SafetensorsFile file_;
  std::string name_;
};

}  // namespace bench
