#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/common/kernel_override.h"
#include "ops/rwkv/rwkv7_params.h"

// Which kernel takes rwkv7, forward and backward alike. No value in device memory has a say.
namespace backreel::detail::gpu {

enum class Rwkv7Choice { plain, recurrent, hopper };

inline bool has_rwkv7_widths(const Rwkv7Params& params, int multiple, int max) {
  return params.width % multiple == 0 && params.value_width % multiple == 0 &&
         std::max(params.width, params.value_width) <= max;
}

inline bool fits_hopper_rwkv7(const Rwkv7Params& params) {
  const Sequences& sequences = params.sequences;
  const int64_t max_chunks = (sequences.tokens / kRwkvChunk) + sequences.count;
  return element_size(params.dtype) == 2 && has_rwkv7_widths(params, 8, 64) && sequences.tokens > 0 &&
         sequences.tokens <= 1 << 30 && params.heads <= 1 << 20 &&
         max_chunks * params.heads < int64_t{1} << 31;
}

inline Rwkv7Choice choose_rwkv7(const Rwkv7Params& params, int compute_capability, KernelChoice forced) {
  if (forced == KernelChoice::plain || params.dtype == f64 || !has_rwkv7_widths(params, 4, 128)) {
    return Rwkv7Choice::plain;
  }
  // A chunk costs the same however few tokens it has, and about as much as this many single steps.
  constexpr int64_t kMaxSteps = 8;
  const bool is_long = params.sequences.tokens > kMaxSteps * params.sequences.count;
  const bool wants_chunks = forced == KernelChoice::tuned || (forced == KernelChoice::automatic && is_long);
  return wants_chunks && compute_capability == 90 && fits_hopper_rwkv7(params) ? Rwkv7Choice::hopper
                                                                               : Rwkv7Choice::recurrent;
}

}  // namespace backreel::detail::gpu
