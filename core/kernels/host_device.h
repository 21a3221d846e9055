#pragma once

// Marks a function that both the CPU and the GPU backend compile.
#ifdef __CUDACC__
#define BACKREEL_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define BACKREEL_HOST_DEVICE inline
#endif

#include <cstdint>

namespace backreel::detail {

BACKREEL_HOST_DEVICE constexpr int64_t divide_up(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}

BACKREEL_HOST_DEVICE constexpr int64_t round_up(int64_t count, int64_t step) {
  return divide_up(count, step) * step;
}

// Tags that pick the `run` overload of a kernel's params.
struct Cpu {};
struct Gpu {
  int index;
};

}  // namespace backreel::detail
