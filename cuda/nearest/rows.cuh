#pragma once

#include "core/kernels/convert.h"
#include "cuda/nearest/packing.h"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/ptx.cuh"

namespace backreel::detail::gpu::search {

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
        has_whole_packs_(is_aligned(matrix) && features % Pack<T>::kCount == 0) {}

  __device__ bool has_whole_packs() const { return has_whole_packs_; }
  template <int Count = Pack<T>::kCount>
  __device__ const Pack<T, Count>* packs() const {
    return reinterpret_cast<const Pack<T, Count>*>(elements_);
  }

  // Zeros follow the last feature.
  __device__ Octet<T> octet_at(int64_t first) const {
    Octet<T> octet = {};
    if (has_whole_packs_) {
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
    constexpr int kStep = 64 / sizeof(T);  // What device memory delivers at once.
    const int count = static_cast<int>(features_ < 64 * kStep ? features_ : 64 * kStep);
#pragma unroll 1
    for (int feature = member * kStep; feature < count; feature += team * kStep) {
      ptx::prefetch_l2(elements_ + feature);
    }
  }

 private:
  const T* elements_;
  int64_t features_;
  bool has_whole_packs_;
};

}  // namespace backreel::detail::gpu::search
