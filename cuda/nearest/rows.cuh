#pragma once

#include "convert.h"
#include "pack.cuh"
#include "packing.h"
#include "ptx.cuh"

namespace backreel::detail::gpu {

template <class T>
struct Octet {
  static constexpr int kPacks = kOctet / Pack<T>::kCount;
  Pack<T> packs[kPacks];

  __device__ T& operator[](int i) { return packs[i / Pack<T>::kCount][i % Pack<T>::kCount]; }
};

// A row of x or y.
template <class T>
class Row {
 public:
  __device__ Row(const void* matrix, int64_t row, int64_t features)
      : elements_(static_cast<const T*>(matrix) + (row * features)),
        features_(features),
        is_aligned_(is_aligned(matrix) && features % Pack<T>::kCount == 0) {}

  // Zeros follow the last feature.
  __device__ Octet<T> octet_at(int64_t first) const {
    Octet<T> octet = {};
    if (is_aligned_) {
#pragma unroll
      for (int i = 0; i < Octet<T>::kPacks; ++i) {
        const int64_t feature = first + (i * Pack<T>::kCount);
        if (feature < features_) octet.packs[i] = *reinterpret_cast<const Pack<T>*>(elements_ + feature);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        if (first + i < features_) octet[i] = elements_[first + i];
      }
    }
    return octet;
  }

  // Asks for the start of the row, as one of `team` threads that do.
  __device__ void prefetch(int member = 0, int team = 1) const {
    constexpr int kLine = kCacheLineBytes / sizeof(T);
    const int count = static_cast<int>(features_ < 32 * kLine ? features_ : 32 * kLine);
#pragma unroll 1
    for (int feature = member * kLine; feature < count; feature += team * kLine) {
      ptx::prefetch_line(elements_ + feature);
    }
  }

 private:
  const T* elements_;
  int64_t features_;
  bool is_aligned_;
};

}  // namespace backreel::detail::gpu
