#pragma once

#include "cuda/runtime/gpu.h"

namespace backreel::testing {

inline constexpr detail::gpu::GpuTraits kH100{
    .multiprocessors = 132, .compute_capability = 90, .shared_bytes_per_block = 227 << 10};
inline constexpr detail::gpu::GpuTraits kA100{
    .multiprocessors = 108, .compute_capability = 80, .shared_bytes_per_block = 163 << 10};
inline constexpr detail::gpu::GpuTraits kL4{.multiprocessors = 58,
                                            .compute_capability = 89,
                                            .shared_bytes_per_block = 99 << 10,
                                            .f32_to_f64_ratio = 64};

}  // namespace backreel::testing
