#pragma once

#include "cuda/nearest/rows.cuh"
#include "cuda/primitives/warp.cuh"
#include "ops/nearest/nearest_params.h"

// Distances of rows, exact in f64 or estimated in f32, and the closest among lanes.
namespace backreel::detail::gpu::nearest {

// The intrinsic is never fused with the addition that follows, whatever the compiler's flags.
__device__ inline double squared_difference(double a, double b) {
  const double difference = __dsub_rn(a, b);
  return __dmul_rn(difference, difference);
}

template <class To, class Elements>
__device__ To element(const Elements* packs, int i) {
  return convert<To>(packs[i / Elements::kCount][i % Elements::kCount]);
}

// Calls add(x[f], y[f]) in order. It loads `Unroll` packs of each row before it uses the first, to hide
// latency.
template <int Unroll, class Elements, class Add>
__device__ void add_packs(const Elements* x, const Elements* y, int64_t packs, const Add& add) {
#pragma unroll 1
  for (; packs >= Unroll; packs -= Unroll, x += Unroll, y += Unroll) {
    Elements a[Unroll];
    Elements b[Unroll];
#pragma unroll
    for (int i = 0; i < Unroll; ++i) {
      a[i] = x[i];
      b[i] = y[i];
    }
#pragma unroll
    for (int f = 0; f < Unroll * Elements::kCount; ++f) add(element<double>(a, f), element<double>(b, f));
  }
  if constexpr (Unroll > 1) add_packs<(Unroll + 2) / 4>(x, y, packs, add);
}

template <class T, class Add>
__device__ void add_features(const Row<T>& x, const Row<T>& y, const Add& add) {
  if (x.is_vectorized() && y.is_vectorized()) {
    return add_packs<(sizeof(T) == 2 ? 4 : 8)>(x.packs(), y.packs(), x.features() / Pack<T>::kCount, add);
  }
  add_packs<8>(x.template packs<1>(), y.template packs<1>(), x.features(), add);
}

// One thread must add all features, because their order matters.
template <class T>
__device__ double exact_distance(MetricId metric, const Row<T>& x, const Row<T>& y) {
  double sum = 0;
  if (metric == MetricId::euclidean) {
    add_features(x, y, [&](double a, double b) { sum += squared_difference(a, b); });
    return sum;
  }
  double xx = 0;
  double yy = 0;
  add_features(x, y, [&](double a, double b) {
    sum += __dmul_rn(a, b);
    xx += __dmul_rn(a, a);
    yy += __dmul_rn(b, b);
  });
  return distance_from_products(metric, sum, xx, yy);
}

template <class T>
__device__ double exact_distance(const NearestParams& params, int64_t query, int64_t row) {
  return exact_distance(params.metric, Row<T>(params.x, query, params.features),
                        Row<T>(params.y, row, params.features));
}

constexpr int kEstimateLanes = 8;

template <class Elements>
__device__ float partial_estimate(const Elements* x, const Elements* y, int packs) {
  constexpr int kUnroll = 8;
  float sum = 0;
#pragma unroll 1
  for (int first = lane_index() % kEstimateLanes; first < packs; first += kUnroll * kEstimateLanes) {
    Elements a[kUnroll] = {};
    Elements b[kUnroll] = {};
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (const int pack = first + (i * kEstimateLanes); pack < packs) {
        a[i] = x[pack];
        b[i] = y[pack];
      }
    }
#pragma unroll
    for (int f = 0; f < kUnroll * Elements::kCount; ++f) {
      const float difference = element<float>(a, f) - element<float>(b, f);
      sum = fmaf(difference, difference, sum);
    }
  }
  return sum;
}

// In f32 and in any order. The whole warp calls it, and each subwarp of kEstimateLanes has its own two rows.
template <class T>
__device__ float estimate_distance(const Row<T>& x, const Row<T>& y, int features) {
  const float partial = x.is_vectorized() && y.is_vectorized()
                            ? partial_estimate(x.packs(), y.packs(), features / Pack<T>::kCount)
                            : partial_estimate(x.template packs<1>(), y.template packs<1>(), features);
  return warp_reduce<kEstimateLanes>(partial, [](float a, float b) { return a + b; });
}

// Reduces over each subwarp of `lanes` lanes.
__device__ inline Neighbour warp_closest(Neighbour closest, int lanes) {
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    closest.offer(__shfl_xor_sync(kFullMask, closest.distance, distance),
                  __shfl_xor_sync(kFullMask, closest.row, distance));
  }
  return closest;
}

}  // namespace backreel::detail::gpu::nearest
