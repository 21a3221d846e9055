#pragma once

#include <backreel/files.h>
#include <backreel/optimizers.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

// Checkpoints on disk. To trade time for memory within a step, see <backreel/checkpoint.h>.
namespace backreel {

/// With the random generator, all that a run needs in order to go on with the same bits.
struct TrainingState {
  /// They need not be tracked. A load writes to them in place, so captured functions stay valid.
  TensorMap parameters;
  /// Each of their parameters must be among those above.
  std::vector<Optimizer*> optimizers = {};
  std::int64_t step = 0;
  /// Whatever else you need, such as a history of losses. A load replaces both maps, with tensors on the CPU.
  TensorMap extras = {};
  Metadata metadata = {};
};

/// Writes one safetensors file with checksums, which replaces the old one only when it is whole on the disk.
/// Gradients are not saved, so call it between steps.
void save_checkpoint(const std::filesystem::path& path, const TrainingState& state);

/// How `load_checkpoint` resumes.
struct ResumeOptions {
  /// The optimizers' options, such as "weight_decay" or "lr", that stay as they are now, whatever the file
  /// has.
  std::vector<std::string> changed_options = {};
};

/// Also restores the generator and the optimizers' rates, and drops gradients. Before it changes anything, it
/// names what is damaged, missing from the file, extra in it, or of another shape or dtype, and any other
/// option of an optimizer that differs.
void load_checkpoint(const std::filesystem::path& path, TrainingState& state,
                     const ResumeOptions& options = {});

/// The parameters alone, from a checkpoint or any other safetensors file. It converts floats to each
/// parameter's dtype, and returns the file's names that went unused. The rest is checked as above.
std::vector<std::string> load_parameters(const std::filesystem::path& path, const TensorMap& parameters);

}  // namespace backreel
