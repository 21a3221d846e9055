#pragma once

#include <cstddef>
#include <cstdint>

#include "host_device.h"

namespace backreel::detail::gpu {

// The most that one instruction loads or stores.
constexpr int kPackBytes = 16;

// Adjacent elements that move as one.
template <class T, int Count = kPackBytes / sizeof(T)>
struct alignas(sizeof(T) * Count) Pack {
  static constexpr int kCount = Count;
  T elements[Count];

  __device__ T& operator[](int i) { return elements[i]; }
  __device__ T operator[](int i) const { return elements[i]; }
};

// True of null, which stands for an absent argument.
BACKREEL_HOST_DEVICE bool is_aligned(const void* data, size_t bytes = kPackBytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

}  // namespace backreel::detail::gpu
