#pragma once

#include "cuda/topk/subwarp.cuh"
#include "ops/topk/topk_params.h"

namespace backreel::detail::gpu::topk {

// Loads a short row of f32, bf16 or f16 scores as f32, which keeps their order. The code after the load is
// thus the same for every dtype.
class RowScores {
 public:
  __device__ RowScores(const TopKParams& params, TopKParams::Row row)
      : params_(params),
        first_(static_cast<const std::byte*>(params.scores) + (params.first_score(row) << size_shift())) {}

  __device__ float operator[](int64_t position) const {
    const int64_t offset = position * params_.inner;
    if (params_.dtype == f32) return reinterpret_cast<const float*>(first_)[offset];
    const uint16_t code = reinterpret_cast<const uint16_t*>(first_)[offset];
    return params_.dtype == bf16 ? widen(bits_as<BFloat16>(code)) : widen(bits_as<Half>(code));
  }

  // Loads this lane's scores of the segments at start, start + Stride, and so on. It reads only those that
  // `wanted` marks, and gives 0 for the others. The whole warp calls it.
  template <int Stride, int Segments, int Count>
  __device__ void load(int start, const uint32_t (&wanted)[Segments],
                       float (&scores)[Segments][Count]) const {
    bool in_packs =
        params_.inner == 1 && (reinterpret_cast<uintptr_t>(first_) >> size_shift()) % kPackScores == 0;
    for (const uint32_t bits : wanted) in_packs = in_packs && bits == (bits & 0x11111111) * 0xf;
    if (__all_sync(kFullMask, in_packs)) return load_packs<Stride>(start, wanted, scores);

    const int64_t own = (start + lane_offset()) * params_.inner;
    if (params_.dtype == f32) {
      return load_scalars<Stride>(reinterpret_cast<const float*>(first_) + own, wanted, scores);
    }
    uint32_t codes[Segments][Count];
    load_scalars<Stride>(reinterpret_cast<const uint16_t*>(first_) + own, wanted, codes);
    widen_all(scores, [&](int s, int bit) { return codes[s][bit]; });
  }

 private:
  __device__ int size_shift() const { return params_.dtype == f32 ? 2 : 1; }

  // Vectorized loads: the scores are contiguous and aligned, and each pack is wanted whole or not at all.
  template <int Stride, int Segments, int Count>
  __device__ void load_packs(int start, const uint32_t (&wanted)[Segments],
                             float (&scores)[Segments][Count]) const {
    if (params_.dtype == f32) return load_packs_as<float, float4, Stride>(start, wanted, scores);
    uint32_t pairs[Segments][Count / 2];
    load_packs_as<uint16_t, uint2, Stride>(start, wanted, pairs);
    widen_all(scores, [&](int s, int bit) { return pairs[s][bit / 2] >> (bit % 2 * 16); });
  }

  template <class T, class Vector, int Stride, class Word, int Segments, int Words>
  __device__ void load_packs_as(int start, const uint32_t (&wanted)[Segments],
                                Word (&words)[Segments][Words]) const {
    constexpr int kPackWords = sizeof(Vector) / sizeof(Word);
    const T* own = reinterpret_cast<const T*>(first_) + start + lane_offset();
#pragma unroll
    for (int s = 0; s < Segments; ++s) {
#pragma unroll
      for (int pack = 0; pack < Words / kPackWords; ++pack) {
        const auto* address = reinterpret_cast<const Vector*>(own + (s * Stride) + (pack * kLoadScores));
        // Read once, so evict-first.
        const Vector loaded = has_bit(wanted[s], pack * kPackScores) ? __ldcs(address) : Vector{};
        memcpy(&words[s][pack * kPackWords], &loaded, sizeof(Vector));
      }
    }
  }

  template <int Stride, class T, class Loaded, int Segments, int Count>
  __device__ void load_scalars(const T* address, const uint32_t (&wanted)[Segments],
                               Loaded (&loaded)[Segments][Count]) const {
#pragma unroll
    for (int s = 0; s < Segments; ++s) {
#pragma unroll
      for (int bit = 0; bit < Count; ++bit) {
        loaded[s][bit] = has_bit(wanted[s], bit) ? __ldca(address) : 0;
        const int next = bit + 1 < Count ? offset_of_bit(bit + 1) : Stride;
        address += (next - offset_of_bit(bit)) * params_.inner;
      }
    }
  }

  // From the 16-bit codes in the low halves of code_of(s, bit).
  template <int Segments, int Count, class CodeOf>
  __device__ void widen_all(float (&scores)[Segments][Count], const CodeOf& code_of) const {
    const auto widen_as = [&]<class T>(T /*type*/) {
#pragma unroll
      for (int s = 0; s < Segments; ++s) {
#pragma unroll
        for (int bit = 0; bit < Count; ++bit) {
          scores[s][bit] = widen(bits_as<T>(static_cast<uint16_t>(code_of(s, bit))));
        }
      }
    };
    params_.dtype == bf16 ? widen_as(BFloat16{}) : widen_as(Half{});
  }

  const TopKParams& params_;
  const std::byte* first_;
};

}  // namespace backreel::detail::gpu::topk
