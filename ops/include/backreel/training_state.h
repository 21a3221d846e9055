#pragma once

#include <backreel/files.h>
#include <backreel/optimizers.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

/// @file
/// Checkpoints: files of training state. For activation checkpointing, see checkpoint.h.
namespace backreel {

/// With the random generator, all that a run needs to resume with bit-identical results.
struct TrainingState {
  /// They need not be tracked. A load writes to them in place, so captured functions stay valid.
  TensorMap parameters;
  /// Each of their parameters must be among those above.
  std::vector<Optimizer*> optimizers = {};
  std::int64_t step = 0;  ///< Your own counter, which is only saved and restored.
  /// Any other tensors, such as a history of losses. A load replaces them, with tensors on the CPU.
  TensorMap extras = {};
  Metadata metadata = {};  ///< Any strings. A load replaces them.
};

/// Writes one safetensors file with checksums, which replaces the old one only when it is complete on disk.
/// Gradients are not saved, so call it between steps.
void save_checkpoint(const std::filesystem::path& path, const TrainingState& state);

/// How `load_checkpoint` resumes.
struct ResumeOptions {
  /// The optimizers' options, such as "weight_decay" or "lr", that keep their current values over the file's,
  /// in every parameter group.
  std::vector<std::string> changed_options = {};
};

/// Restores the state, the generator and the learning rates, and drops gradients. It throws before changing
/// anything if a tensor is damaged, missing from the file, extra in it, or of another shape or dtype, if
/// any other option of a parameter's group differs, or if the file has several rates for one group. The error
/// names them.
void load_checkpoint(const std::filesystem::path& path, TrainingState& state,
                     const ResumeOptions& options = {});

/// Loads the parameters alone, from a checkpoint or any other safetensors file. It converts floats to each
/// parameter's dtype, and returns the file's unused names. Otherwise it checks as load_checkpoint() does.
std::vector<std::string> load_parameters(const std::filesystem::path& path, const TensorMap& parameters);

}  // namespace backreel
