#pragma once

#include <backreel/dtype.h>

#include <limits>

#include "core/kernels/convert.h"
#include "ops/common/index_view.h"
#include "ops/common/range.h"

namespace backreel::detail {

// The batch id of each row; all 0 if no ids were given.
struct BatchIds {
  IndexView ids;
  int64_t rows;
  FaultSink negative, unsorted;

  BACKREEL_HOST_DEVICE int64_t operator[](int64_t row) const { return ids.at_or(row, 0); }

  BACKREEL_HOST_DEVICE Range rows_with(int64_t id) const {
    const int64_t begin = partition_point(0, rows, [&](int64_t row) { return (*this)[row] < id; });
    return {begin, partition_point(begin, rows, [&](int64_t row) { return (*this)[row] <= id; })};
  }

  BACKREEL_HOST_DEVICE void check(int64_t row) const {
    const int64_t id = (*this)[row];
    if (id < 0) negative.raise(row, id);
    if (row > 0 && id < (*this)[row - 1]) unsorted.raise(row, id, (*this)[row - 1]);
  }
};

// The best point seen so far. Points may be offered in any order.
struct Closest {
  double distance = std::numeric_limits<double>::quiet_NaN();
  int64_t row = std::numeric_limits<int64_t>::max();

  // NaN loses to any other distance, and the lower row wins a tie.
  BACKREEL_HOST_DEVICE void offer(double other_distance, int64_t other_row) {
    const bool is_nearer = other_distance < distance;
    const bool is_farther = other_distance > distance;
    const bool holds_nan = is_nan(distance);
    const bool offers_nan = is_nan(other_distance);
    const bool is_lower = other_row < row;
    // No early return, so that a GPU needs no branch.
    const bool wins = holds_nan == offers_nan ? is_nearer || (is_lower && !is_farther) : holds_nan;
    distance = wins ? other_distance : distance;
    row = wins ? other_row : row;
  }
};

// Distances are f64 sums of squared differences, in feature order and with no fused multiply-add.
struct NearestParams {
  DType dtype;
  const void* x;  // Dense [batch_x.rows, features].
  const void* y;  // Dense [batch_y.rows, features].
  int64_t features;
  BatchIds batch_x, batch_y;
  FaultSink no_candidates;
  int64_t* out;
  void* distances;  // Null, or [batch_x.rows]: f64 for points of f64, else f32.
  bool direct;      // Whether to compute every distance exactly, with no filter.

  BACKREEL_HOST_DEVICE void answer(int64_t query, Closest closest) const {
    out[query] = closest.row;
    if (distances == nullptr) return;
    // Processors differ in the bits that they give a NaN.
    const bool is_number = !is_nan(closest.distance);
    if (dtype == f64) {
      static_cast<double*>(distances)[query] =
          is_number ? closest.distance : std::numeric_limits<double>::quiet_NaN();
    } else {
      static_cast<float*>(distances)[query] =
          is_number ? static_cast<float>(closest.distance) : std::numeric_limits<float>::quiet_NaN();
    }
  }

  // The rows of y that a query may choose from. An empty range is a fault.
  BACKREEL_HOST_DEVICE Range candidates(int64_t query) const {
    const Range range = batch_y.rows_with(batch_x[query]);
    if (range.size() == 0) no_candidates.raise(batch_x[query], query);
    return range;
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
