#pragma once

#include "cuda/nearest/packing.h"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/ptx.cuh"
#include "cuda/primitives/warp.cuh"

namespace backreel::detail::gpu::nearest {

template <class T>
struct Chunk {
  static constexpr int kPacks = kChunkColumns / Pack<T>::kCount;
  Pack<T> packs[kPacks];

  __device__ T& operator[](int i) { return packs[i / Pack<T>::kCount][i % Pack<T>::kCount]; }
};

// A row of x or y.
template <class T>
class Row {
 public:
  // One that does not exist reads as zeros.
  __device__ Row(const void* matrix, int64_t row, int64_t features, bool exists = true)
      : elements_(static_cast<const T*>(matrix) + (row * features)),
        features_(exists ? features : 0),
        is_vectorized_(is_aligned(matrix) && features % Pack<T>::kCount == 0) {}

  __device__ int64_t features() const { return features_; }
  __device__ bool is_vectorized() const { return is_vectorized_; }
  template <int Count = Pack<T>::kCount>
  __device__ const Pack<T, Count>* packs() const {
    return reinterpret_cast<const Pack<T, Count>*>(elements_);
  }

  // Zeros follow the last feature.
  __device__ Chunk<T> load_chunk(int64_t first) const {
    Chunk<T> chunk = {};
    if (is_vectorized_) {
#pragma unroll
      for (int i = 0; i < Chunk<T>::kPacks; ++i) {
        const int64_t feature = first + (i * Pack<T>::kCount);
        if (feature < features_) chunk.packs[i] = *reinterpret_cast<const Pack<T>*>(elements_ + feature);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kChunkColumns; ++i) {
        if (first + i < features_) chunk[i] = elements_[first + i];
      }
    }
    return chunk;
  }

  // Prefetches the start of the row into L2, with the work shared among `threads` threads.
  __device__ void prefetch(int rank, int threads) const {
    constexpr int kStep = 64 / sizeof(T);  // The access granularity of device memory.
    const int count = static_cast<int>(features_ < 64 * kStep ? features_ : 64 * kStep);
#pragma unroll 1
    for (int feature = rank * kStep; feature < count; feature += threads * kStep) {
      ptx::prefetch_l2(elements_ + feature);
    }
  }

 private:
  const T* elements_;
  int64_t features_;
  bool is_vectorized_;
};

// In f64, where no square of an f32 overflows or vanishes. The whole warp calls it, and each subwarp of
// `Lanes` has a row of its own.
template <int Lanes, class T>
__device__ double row_norm(const Row<T>& row) {
  double sum = 0;
#pragma unroll 4
  for (int first = lane_index() % Lanes * kChunkColumns; first < row.features();
       first += Lanes * kChunkColumns) {
    Chunk<T> chunk = row.load_chunk(first);
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) {
      sum = fma(convert<double>(chunk[i]), convert<double>(chunk[i]), sum);
    }
  }
  return sqrt(warp_reduce<Lanes>(sum, [](double a, double b) { return a + b; }));
}

}  // namespace backreel::detail::gpu::nearest
