#pragma once

#include <backreel/dtype.h>

#include <cstdint>
#include <type_traits>

// What attention's backward on tensor cores keeps in global memory.
namespace backreel::detail::gpu {

// In f16, P is times 2^14 on its way to the tensor cores, which keeps small ones from underflowing.
template <class T>
constexpr int kProbabilityBias = std::is_same_v<T, Half> ? 14 : 0;
template <class T>
constexpr float kUnbias = 1.0F / (1 << kProbabilityBias<T>);

struct alignas(16) RowState {
  // P is 2^(log2_scale * (score - large_max) + offset). A max that can be folded is in the offset instead.
  float large_max, offset;
  float delta;  // The dot product of the row's result and its gradient, times kUnbias.
};

struct BackwardWorkspace {
  int64_t row_count;
  RowState* rows;  // In the order of the statistics.
  float* dq;       // So far, at the padded width, in a layout of the kernel's own.
  // For each part of dQ and each tile of keys, the last step that it has added.
  unsigned* progress;
  int64_t progress_count;
  unsigned* ticket;  // The next tile of keys.
};

// No tile has this number, nor any that counting can make of it.
constexpr unsigned kNoTicket = 1U << 31U;

}  // namespace backreel::detail::gpu
