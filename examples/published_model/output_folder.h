#pragma once

#include <filesystem>

#include "model.h"

namespace published {

// Where one run keeps its checkpoint, and in the end its model. Each file appears whole or not at all, and no
// file is replaced or removed but that checkpoint.
class OutputFolder {
 public:
  // Makes and locks it. Throws if it holds a part of any other model or run.
  OutputFolder(const std::filesystem::path& path, const std::filesystem::path& model,
               br::Metadata fingerprint);

  bool has_checkpoint() const;
  bool has_model() const;
  std::filesystem::path checkpoint() const;
  // Throws unless the disk has room for the checkpoint, beside the next one or the model.
  void require_room(double checkpoint_bytes, double model_bytes) const;

  void save_checkpoint(br::TrainingState& state) const;
  // Those of the config, the tokenizer's files and the chat template that are not there yet.
  void add_small_files() const;
  // The weights are f32. They go last, after the files that describe them.
  void save_model(const br::TensorMap& weights) const;
  void remove_checkpoint() const;

 private:
  void require_same_run(const std::filesystem::path& file) const;
  void require_only_own_files() const;

  std::filesystem::path path_;
  br::FileLock lock_;
  std::map<std::string, std::string> small_files_;  // Their contents, by name.
  br::Metadata fingerprint_;
};

}  // namespace published
