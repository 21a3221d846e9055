#pragma once

#include "names.h"

namespace checker {

// Named tensors on disk, loaded on request. In a folder of npy files each goes by its file's name, and that
// of a single npy file is "array".
class Source {
 public:
  explicit Source(const std::filesystem::path& path);

  const std::map<std::string, br::StoredTensor>& tensors() const {
    return safetensors_ ? safetensors_->tensors() : arrays_;
  }
  br::Metadata metadata() const { return safetensors_ ? safetensors_->metadata() : br::Metadata{}; }
  Tensor load(const std::string& name) const;

 private:
  std::optional<br::SafetensorsFile> safetensors_;
  std::map<std::string, std::filesystem::path> npy_files_;
  std::map<std::string, br::StoredTensor> arrays_;
};

}  // namespace checker
