#pragma once

#include "nearest_kernel.h"
#include "rows.cuh"

// The distance that defines the answer.
namespace backreel::detail::gpu {

// The intrinsics are never fused, whatever the compiler's flags.
__device__ inline double add_squared_difference(double sum, double a, double b) {
  const double difference = __dsub_rn(a, b);
  return __dadd_rn(sum, __dmul_rn(difference, difference));
}

// One thread must add all features in order, so it reads ahead to have memory's delay pass meanwhile.
template <class T>
__device__ double exact_distance(const NearestKernel& kernel, int64_t query, int64_t point) {
  constexpr int kAhead = sizeof(T) == sizeof(double) ? 1 : 3;
  const Row<T> x(kernel.x, query, kernel.features);
  const Row<T> y(kernel.y, point, kernel.features);
  Octet<T> a[kAhead];
  Octet<T> b[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) {
    a[i] = x.octet_at(i * kOctet);
    b[i] = y.octet_at(i * kOctet);
  }
  x.prefetch();
  y.prefetch();
  double sum = 0;
  for (int64_t done = 0;;) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
#pragma unroll
      for (int f = 0; f < kOctet; ++f) {
        sum = add_squared_difference(sum, convert<double>(a[i][f]), convert<double>(b[i][f]));
      }
      a[i] = x.octet_at(done + (kAhead * kOctet));
      b[i] = y.octet_at(done + (kAhead * kOctet));
      done += kOctet;
      if (done >= kernel.features) return sum;
    }
  }
}

}  // namespace backreel::detail::gpu
