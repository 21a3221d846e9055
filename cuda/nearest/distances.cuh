#pragma once

#include "cuda/nearest/rows.cuh"
#include "cuda/primitives/warp.cuh"

// The squared distance of two rows: exactly, or quickly.
namespace backreel::detail::gpu::search {

// A term of the distance that defines the answer. The intrinsic is never fused with the addition that
// follows, whatever the compiler's flags.
__device__ inline double squared_difference(double a, double b) {
  const double difference = __dsub_rn(a, b);
  return __dmul_rn(difference, difference);
}

template <class To, class Elements>
__device__ To element(const Elements* packs, int i) {
  return convert<To>(packs[i / Elements::kCount][i % Elements::kCount]);
}

// Reads `Batch` packs of each row before it needs the first, to wait for memory less often.
template <int Batch, class Elements>
__device__ double add_packs(double sum, const Elements* x, const Elements* y, int64_t packs) {
#pragma unroll 1
  for (; packs >= Batch; packs -= Batch, x += Batch, y += Batch) {
    Elements a[Batch];
    Elements b[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      a[i] = x[i];
      b[i] = y[i];
    }
#pragma unroll
    for (int f = 0; f < Batch * Elements::kCount; ++f) {
      sum += squared_difference(element<double>(a, f), element<double>(b, f));
    }
  }
  if constexpr (Batch > 1) return add_packs<(Batch + 2) / 4>(sum, x, y, packs);
  return sum;
}

// One thread must add all features, because their order matters.
template <class T>
__device__ double exact_distance(const Row<T>& x, const Row<T>& y, int64_t features) {
  if (x.has_whole_packs() && y.has_whole_packs()) {
    return add_packs < sizeof(T) == 2 ? 4 : 8 > (0, x.packs(), y.packs(), features / Pack<T>::kCount);
  }
  return add_packs<8>(0, x.template packs<1>(), y.template packs<1>(), features);
}

constexpr int kEstimateLanes = 8;

template <class Elements>
__device__ float estimate_share(const Elements* x, const Elements* y, int packs) {
  constexpr int kBatch = 8;
  float sum = 0;
#pragma unroll 1
  for (int first = lane_index() % kEstimateLanes; first < packs; first += kBatch * kEstimateLanes) {
    Elements a[kBatch] = {};
    Elements b[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (const int pack = first + (i * kEstimateLanes); pack < packs) {
        a[i] = x[pack];
        b[i] = y[pack];
      }
    }
#pragma unroll
    for (int f = 0; f < kBatch * Elements::kCount; ++f) {
      const float difference = element<float>(a, f) - element<float>(b, f);
      sum = fmaf(difference, difference, sum);
    }
  }
  return sum;
}

// In f32 and in any order. By a whole warp, of which each kEstimateLanes lanes have the same two rows.
template <class T>
__device__ float estimate_distance(const Row<T>& x, const Row<T>& y, int features) {
  const float share = x.has_whole_packs() && y.has_whole_packs()
                          ? estimate_share(x.packs(), y.packs(), features / Pack<T>::kCount)
                          : estimate_share(x.template packs<1>(), y.template packs<1>(), features);
  return warp_reduce<kEstimateLanes>(share, [](float a, float b) { return a + b; });
}

}  // namespace backreel::detail::gpu::search
