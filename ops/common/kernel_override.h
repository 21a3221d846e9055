#pragma once

#include <functional>
#include <optional>

#include "core/util/override.h"

namespace backreel::detail {

// `portable` is the best that any supported GPU, or any processor of the vector level, can run. `tuned` is
// this one's best.
enum class KernelChoice { automatic, plain, portable, tuned };

// What a test sets, through an Override, to run small cases down paths that only large or rare ones would
// take. An op follows the fields that apply to it. A case that the forced kernel cannot take goes to one that
// can.
struct KernelOverride {
  KernelChoice choice = KernelChoice::automatic;
  // Whether the blocks of a kernel for long rows share each row. Either value passes over kernels for short
  // rows.
  std::optional<bool> split = std::nullopt;
  // Plans for a GPU of this size.
  std::optional<int> multiprocessors = std::nullopt;
  // Makes a filter that guesses its threshold guess wrong, so that its fallback runs.
  bool force_fallback = false;
  // Scales the error bound of a filter that has one.
  float bound_scale = 1;
  // Is given the filter's params after its launches, while its workspace is still there.
  const std::function<void(const void*)>* inspect = nullptr;
};

inline constinit thread_local KernelOverride kernel_override;

inline bool may_take_tuned_kernel() { return kernel_override.choice != KernelChoice::plain; }

}  // namespace backreel::detail
