#pragma once

#include "ops/common/index_view.h"
#include "ops/common/range.h"
#include "ops/common/rank_key.h"

namespace backreel::detail {

// A query's bounds, clipped to the axis. An absent one leaves its side open.
BACKREEL_HOST_DEVICE Range window_of(IndexView starts, IndexView ends, int64_t query, int64_t length) {
  const int64_t begin = Range{0, length}.clamp(starts.at_or(query, 0));
  return {begin, Range{begin, length}.clamp(ends.at_or(query, length))};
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

  BACKREEL_HOST_DEVICE Range window(Row row) const { return window_of(starts, ends, row.query, length); }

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
