#pragma once

#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/alignment.h"
#include "cuda/primitives/ptx.cuh"

namespace backreel::detail::gpu {

// Adjacent elements, for one vectorized load or store.
template <class T, int Count = kPackBytes / sizeof(T)>
struct alignas(sizeof(T) * Count) Pack {
  static constexpr int kCount = Count;
  T elements[Count];

  __device__ T& operator[](int i) { return elements[i]; }
  __device__ T operator[](int i) const { return elements[i]; }
};

// ld.global.cs: the cache evicts the input first, and so keeps more of the output for the next kernel.
template <class T, int Count>
__device__ Pack<T, Count> load_cs(const T* first) {
  if constexpr (sizeof(Pack<T, Count>) == sizeof(uint4)) {
    return bits_as<Pack<T, Count>>(__ldcs(reinterpret_cast<const uint4*>(first)));
  } else {
    return *reinterpret_cast<const Pack<T, Count>*>(first);
  }
}

// A pack of f32 or 16-bit floats, kept in four registers and widened only when an element is read.
template <class T>
struct RawPack {
  uint4 bits;

  static __device__ RawPack load(const T* first) { return {*reinterpret_cast<const uint4*>(first)}; }
  static __device__ RawPack load_cs(const T* first) {
    return {__ldcs(reinterpret_cast<const uint4*>(first))};
  }

  __device__ float operator[](int i) const {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    const uint32_t word = words[i * sizeof(T) / 4];
    if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xffff0000);
    } else if constexpr (std::is_same_v<T, Half>) {
      return to_f32(bits_as<Half>(static_cast<uint16_t>(word >> (i % 2 * 16))));
    } else {
      return __uint_as_float(word);
    }
  }
};

// 16-bit elements are rounded in pairs.
template <class T, int Count>
__device__ Pack<T, Count> rounded(const Pack<Wide<T>, Count>& values) {
  if constexpr (NarrowFloat<T> && Count > 1) {
    Pack<uint32_t, Count / 2> pairs;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) pairs[i] = ptx::round_pair<T>(values[2 * i], values[(2 * i) + 1]);
    return bits_as<Pack<T, Count>>(pairs);
  } else if constexpr (NarrowFloat<T>) {
    return {convert<T>(values[0])};
  } else {
    return values;
  }
}

template <class T, int Count>
__device__ void store_rounded(T* first, const Pack<Wide<T>, Count>& values) {
  using Words =
      std::conditional_t<NarrowFloat<T> && (Count > 1), Pack<uint32_t, (Count + 1) / 2>, Pack<T, Count>>;
  *reinterpret_cast<Words*>(first) = bits_as<Words>(rounded<T>(values));
}

// 16-bit elements are taken in pairs, which keeps a pack in as few registers as it has words.
template <class T, int Count>
__device__ Pack<Wide<T>, Count> widened(const Pack<T, Count>& pack) {
  Pack<Wide<T>, Count> values;
  if constexpr (NarrowFloat<T> && Count > 1) {
    const auto pairs = bits_as<Pack<uint32_t, Count / 2>>(pack);
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      const float2 pair = ptx::widen_pair<T>(pairs[i / 2]);
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = widen(pack[i]);
  }
  return values;
}

template <int Count, class T>
__device__ Pack<Wide<T>, Count> load_widened(const T* first) {
  return widened(load_cs<T, Count>(first));
}

// Calls body<T, Count>(). A kernel's "vector" is Count elements: a whole pack if `has_packs`, or else one.
template <class Body>
void visit_vector_width(DType dtype, bool has_packs, const Body& body) {
  visit_float(dtype, [&]<class T>() {
    has_packs ? body.template operator()<T, Pack<T>::kCount>() : body.template operator()<T, 1>();
  });
}

}  // namespace backreel::detail::gpu
