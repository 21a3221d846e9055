#pragma once

#include <backreel/dtype.h>

#include <concepts>

#include "core/kernels/host_device.h"

// The element types that the kit has instructions for. Any other is a compile error.
namespace backreel::detail::gpu {

template <class T>
concept Float16 = std::same_as<T, Half> || std::same_as<T, BFloat16>;

// Tensor cores read a float as TF32.
template <class T>
concept MmaElement = Float16<T> || std::same_as<T, float>;

}  // namespace backreel::detail::gpu
