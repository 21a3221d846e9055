#pragma once

#include <algorithm>
#include <type_traits>

#include "convert.h"
#include "index_view.h"

namespace backreel::detail {

template <class T>
using RankKey = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// An integer as wide as the score that is higher for a better one. All NaNs are equal and above +inf,
// and -0 equals +0.
template <class T>
BACKREEL_HOST_DEVICE RankKey<T> rank_key(T score, bool largest) {
  using Key = RankKey<T>;
  constexpr Key kSign = Key{1} << ((8 * sizeof(T)) - 1);
  constexpr Key kAllBits = kSign | (kSign - 1);
  const Key bits = bits_as<std::conditional_t<sizeof(T) == 2, uint16_t, Key>>(score);
  const Key magnitude = bits & (kSign - 1);
  const Key signed_key = bits >= kSign ? kSign - magnitude : kSign + magnitude;
  const Key key = is_nan(widen(score)) ? kAllBits : signed_key;
  return largest ? key : kAllBits - key;
}

// Finds the k best positions along the middle axis of dense scores [outer, length, inner]. The lower
// position wins a tie, and -1 pads the answer where a window is shorter than k.
struct TopKKernel {
  // GPU histograms count in 32 bits.
  static constexpr int64_t kMaxLength = 0xffffffff;

  DType dtype;
  const void* scores;
  int64_t outer, length, inner;
  IndexView starts, ends;  // By outer index; absent for the whole axis.
  int64_t k;
  bool largest;
  bool best_first;  // Else in ascending position.
  DType out_dtype;  // i32 or i64.
  void* out;
  bool k_is_last_axis;  // [outer, inner, k], else [outer, k, inner].

  // A row is one (outer, inner) pair.
  BACKREEL_HOST_DEVICE int64_t rows() const { return outer * inner; }

  BACKREEL_HOST_DEVICE Range window(int64_t row) const {
    const int64_t begin = std::min(std::max<int64_t>(starts.at_or(row / inner, 0), 0), length);
    return {begin, std::min(std::max(ends.at_or(row / inner, length), begin), length)};
  }

  // Consecutive positions are `inner` apart.
  BACKREEL_HOST_DEVICE int64_t first_score(int64_t row) const {
    return (row / inner * length * inner) + (row % inner);
  }

  // A row's k answers.
  struct Answers {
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

  BACKREEL_HOST_DEVICE Answers answers(int64_t row) const {
    if (k_is_last_axis) return {out, row * k, 1, out_dtype == i64};
    return {out, (row / inner * k * inner) + (row % inner), inner, out_dtype == i64};
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
