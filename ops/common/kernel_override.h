#pragma once

#include <cstdint>
#include <optional>

#include "core/util/override.h"

namespace backreel::detail {

// `portable` is the best that any supported GPU, or any processor of the vector level, can run. `tuned` is
// this one's best.
enum class KernelChoice { automatic, plain, portable, tuned };

// Tests set this, through an Override, to send small cases down paths that only large or rare ones take. An
// op follows the fields that apply to it. Where the forced kernel does not support a case, another runs it.
struct KernelOverride {
  KernelChoice choice = KernelChoice::automatic;
  // Whether a long-row kernel splits each row over blocks. Either value skips the short-row kernels.
  std::optional<bool> split = std::nullopt;
  // Plans for a GPU with this many SMs.
  std::optional<int> multiprocessors = std::nullopt;
  // Plans for a GPU with this much shared memory for a block.
  std::optional<int> shared_bytes_per_block = std::nullopt;
  // The scratch memory of an op that works through its rows in chunks.
  std::optional<int64_t> chunk_bytes = std::nullopt;
  // Makes a filter that guesses its threshold guess wrong, so that its fallback runs.
  bool force_fallback = false;
  // Scales the error bound of a filter that has one.
  float bound_scale = 1;
  // Called with the filter's params after its launches, while its workspace is still allocated.
  void (*inspect)(const void* params) = nullptr;
};

inline constinit thread_local KernelOverride kernel_override;

inline bool may_take_tuned_kernel() { return kernel_override.choice != KernelChoice::plain; }

}  // namespace backreel::detail
