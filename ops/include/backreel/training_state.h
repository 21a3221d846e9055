#pragma once

#include <backreel/files.h>
#include <backreel/optimizers.h>

#include <cstdint>
#include <filesystem>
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

/// Writes one safetensors file, which replaces the old one only when it is whole on the disk. Gradients are
/// not saved, so call it between steps.
void save_checkpoint(const std::filesystem::path& path, const TrainingState& state);

/// Also restores the generator and the optimizers' rates, though not their other options, and drops
/// gradients. Before it changes anything, it names what is missing from the file, extra in it, or of another
/// shape or dtype.
void load_checkpoint(const std::filesystem::path& path, TrainingState& state);

/// The parameters alone, checked likewise, from a checkpoint or any other safetensors file.
void load_parameters(const std::filesystem::path& path, const TensorMap& parameters);

}  // namespace backreel
