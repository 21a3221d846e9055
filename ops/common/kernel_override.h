#pragma once

#include "override.h"

namespace backreel::detail {

// Where an op has a tuned kernel and a plain sibling, tests force each over the same cases. `portable` is the
// best that any supported GPU, or any processor of the vector level, can run. `tuned` is this one's best.
enum class KernelChoice { automatic, plain, portable, tuned };

inline thread_local KernelChoice kernel_choice = KernelChoice::automatic;

inline bool may_take_tuned_kernel() { return kernel_choice != KernelChoice::plain; }

}  // namespace backreel::detail
