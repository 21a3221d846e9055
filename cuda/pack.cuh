#pragma once

#include "alignment.h"

namespace backreel::detail::gpu {

// Adjacent elements that move as one.
template <class T, int Count = kPackBytes / sizeof(T)>
struct alignas(sizeof(T) * Count) Pack {
  static constexpr int kCount = Count;
  T elements[Count];

  __device__ T& operator[](int i) { return elements[i]; }
  __device__ T operator[](int i) const { return elements[i]; }
};

}  // namespace backreel::detail::gpu
