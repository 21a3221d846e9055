#pragma once

#include <type_traits>

#include "core/kernels/convert.h"
#include "ops/common/index_view.h"
#include "ops/common/range.h"

namespace backreel::detail {

template <class T>
using RankKey = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// An unsigned radix key, as wide as the score and higher for a better one. All NaNs are equal and above +inf,
// and -0 equals +0.
template <class T>
BACKREEL_HOST_DEVICE RankKey<T> rank_key(T score, bool largest) {
  using Key = RankKey<T>;
  constexpr Key kSign = Key{1} << ((8 * sizeof(T)) - 1);
  constexpr Key kAllBits = kSign | (kSign - 1);
  Key key;
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) {
    // The same in half the instructions: on a GPU, adding 0 turns -0 into +0 and every NaN into 0x7fffffff.
    const int32_t bits = __float_as_int(__fadd_rn(score, 0));
    key = abs(bits) | (~bits & kSign);
  } else
#endif
  {
    const Key bits = bits_as<std::conditional_t<sizeof(T) == 2, uint16_t, Key>>(score);
    const Key magnitude = bits & (kSign - 1);
    const Key signed_key = bits >= kSign ? kSign - magnitude : kSign + magnitude;
    key = is_nan(widen(score)) ? kAllBits : signed_key;
  }
  return largest ? key : kAllBits - key;
}

// Widening bf16 or f16 to f32 keeps the order. This many low bits of the f32's key then need no comparing.
BACKREEL_HOST_DEVICE int unused_key_bits(DType dtype) {
  if (dtype == bf16) return FormatOf<BFloat16>::kDroppedBits;
  return dtype == f16 ? FormatOf<Half>::kDroppedBits : 0;
}

// Finds the k best positions along the middle axis of scores [outer, length, inner], whose last two axes are
// dense. The lower position wins a tie, and -1 pads the output where a window is shorter than k.
struct TopKParams {
  // GPU histograms count in 32 bits.
  static constexpr int64_t kMaxLength = 0xffffffff;

  DType dtype;
  const void* scores;
  int64_t outer, length, inner;
  int64_t outer_stride;
  IndexView starts = {}, ends = {};  // By outer index; absent for the whole axis.
  int64_t k;
  bool largest = true;
  bool sorted = false;  // Else in ascending position.
  DType out_dtype;      // i32 or i64.
  void* out;
  bool k_is_last_axis = false;  // [outer, inner, k], else [outer, k, inner].

  // One (outer, inner) pair.
  struct Row {
    int64_t query, group;
  };

  BACKREEL_HOST_DEVICE int64_t rows() const { return outer * inner; }
  BACKREEL_HOST_DEVICE Row row(int64_t i) const { return inner == 1 ? Row{i, 0} : Row{i / inner, i % inner}; }

  BACKREEL_HOST_DEVICE Range window(Row row) const {
    const int64_t begin = Range{0, length}.clamp(starts.at_or(row.query, 0));
    return {begin, Range{begin, length}.clamp(ends.at_or(row.query, length))};
  }

  // Consecutive positions are `inner` apart.
  BACKREEL_HOST_DEVICE int64_t first_score(Row row) const { return (row.query * outer_stride) + row.group; }

  // A row's k output indices.
  struct Output {
    void* out;
    int64_t first, stride;
    bool is_64_bit;

    BACKREEL_HOST_DEVICE int64_t get(int64_t slot) const {
      return IndexView{out, is_64_bit}[first + (slot * stride)];
    }
    BACKREEL_HOST_DEVICE void set(int64_t slot, int64_t position) const {
      if (is_64_bit) {
        static_cast<int64_t*>(out)[first + (slot * stride)] = position;
      } else {
        static_cast<int32_t*>(out)[first + (slot * stride)] = static_cast<int32_t>(position);
      }
    }
  };

  BACKREEL_HOST_DEVICE Output output(Row row) const {
    if (k_is_last_axis) return {out, ((row.query * inner) + row.group) * k, 1, out_dtype == i64};
    return {out, (row.query * k * inner) + row.group, inner, out_dtype == i64};
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
