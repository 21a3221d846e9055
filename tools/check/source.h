#pragma once

#include "tools/check/common.h"

namespace checker {

bool is_loadable(const br::StoredTensor& stored);
std::string quoted_list(const std::vector<std::string>& names);

// Named tensors on disk, loaded on request. In a folder of npy files each goes by its file's name, and that
// of a single npy file is "array". An npz file is loaded whole.
class Source {
 public:
  // Given `tensors`, it holds those, and the path is only their name.
  explicit Source(const std::filesystem::path& path, const std::optional<br::TensorMap>& tensors = {});

  const std::map<std::string, br::StoredTensor>& tensors() const {
    return safetensors_ ? safetensors_->tensors() : arrays_;
  }
  br::Metadata metadata() const { return safetensors_ ? safetensors_->metadata() : br::Metadata{}; }
  Tensor load(const std::string& name) const;

  // The names of what else its folder holds, apart from hidden files.
  const std::vector<std::string>& unread() const { return unread_; }
  // Throws if one of those may hold a tensor: it is no script, text or picture, or it is named after one of
  // the `wanted` tensors that is missing.
  void refuse_unread_tensors(const std::vector<std::string>& wanted = {}) const;

 private:
  void hold(const br::TensorMap& tensors);
  void list_folder();

  br::detail::FileChecks check_;
  std::vector<std::string> unread_;
  std::optional<br::SafetensorsFile> safetensors_;
  std::map<std::string, std::filesystem::path> npy_files_;
  br::TensorMap held_;
  std::map<std::string, br::StoredTensor> arrays_;
};

}  // namespace checker
