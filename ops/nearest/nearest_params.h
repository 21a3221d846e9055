#pragma once

#include <backreel/dtype.h>

#include <cmath>
#include <functional>
#include <limits>

#include "core/kernels/convert.h"
#include "ops/common/index_view.h"
#include "ops/common/range.h"

namespace backreel::detail {

// The public Metric, whose header kernels do not see.
enum class MetricId : uint8_t { euclidean, inner_product, cosine };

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

// A point and its distance from a query. The default one stands for none, and loses to every point.
struct alignas(16) Neighbour {
  static constexpr int64_t kNoRow = std::numeric_limits<int64_t>::max();

  double distance = std::numeric_limits<double>::quiet_NaN();
  int64_t row = kNoRow;

  // NaN loses to any other distance, and the lower row wins a tie. No early return, so that a GPU needs no
  // branch.
  BACKREEL_HOST_DEVICE bool beats(const Neighbour& other) const {
    const bool is_nearer = distance < other.distance;
    const bool is_farther = distance > other.distance;
    const bool other_is_nan = is_nan(other.distance);
    const bool is_lower = row < other.row;
    return is_nan(distance) == other_is_nan ? is_nearer || (is_lower && !is_farther) : other_is_nan;
  }

  // Keeps the better of the two. Points may be offered in any order.
  BACKREEL_HOST_DEVICE void offer(double other_distance, int64_t other_row) {
    const bool wins = Neighbour{other_distance, other_row}.beats(*this);
    distance = wins ? other_distance : distance;
    row = wins ? other_row : row;
  }
};

// The distance by inner product or cosine, from x . y, x . x and y . y.
BACKREEL_HOST_DEVICE double distance_from_products(MetricId metric, double xy, double xx, double yy) {
  if (metric == MetricId::inner_product) return 0 - xy;
  return xx == 0 || yy == 0 ? 1 : 1 - (xy / (std::sqrt(xx) * std::sqrt(yy)));
}

// Lists of neighbours are counted in an int.
constexpr int64_t kMaxNeighbours = int64_t{1} << 28;

// For a series of searches that differ only in y's values, as in k-means. A backend may keep its work on x.
struct SearchSeries {
  std::function<void*(int64_t bytes)> workspace;  // Gives the same block each time.
  bool keeps_queries;                             // Whether to use what the last search left there.
};

// A search for each query's k nearest points. Every sum in a distance is in f64, starts from 0, goes in
// feature order and has no fused multiply-add.
struct NearestParams {
  DType dtype;
  MetricId metric = MetricId::euclidean;
  bool exclude_self = false;
  bool direct = false;        // Whether to compute every distance exactly, with no filter.
  bool needs_points = false;  // Whether a query whose batch is empty is a fault, as it is for `nearest`.
  const void* x;              // Dense [batch_x.rows, features].
  const void* y;              // Dense [batch_y.rows, features].
  int64_t features;
  BatchIds batch_x, batch_y;
  int64_t k = 1;  // At least 1, and perhaps more than there are points.
  FaultSink no_points = {};
  const void* prepared = nullptr;  // Null, or what PrepareParams made of y. Then there are no batch ids.
  const SearchSeries* series = nullptr;  // Only the host reads it.
  int64_t* out = nullptr;                // [batch_x.rows, k]
  void* distances = nullptr;             // Null, or shaped like `out`: f64 for points of f64, else f32.

  BACKREEL_HOST_DEVICE bool has_batches() const {
    return batch_x.ids.data != nullptr || batch_y.ids.data != nullptr;
  }
  // Of the best points, this many hold a query's answer.
  BACKREEL_HOST_DEVICE int64_t needed() const { return k + (exclude_self ? 1 : 0); }
  BACKREEL_HOST_DEVICE bool allows(int64_t query, int64_t row) const { return !exclude_self || row != query; }

  // Every rank below k must get one, if only the default.
  BACKREEL_HOST_DEVICE void answer(int64_t query, int64_t rank, Neighbour neighbour) const {
    const int64_t at = (query * k) + rank;
    const bool exists = neighbour.row != Neighbour::kNoRow;
    out[at] = exists ? neighbour.row : -1;
    if (distances == nullptr) return;
    const double distance = exists ? neighbour.distance : std::numeric_limits<double>::infinity();
    // Processors differ in the bits that they give a NaN.
    if (dtype == f64) {
      static_cast<double*>(distances)[at] =
          is_nan(distance) ? std::numeric_limits<double>::quiet_NaN() : distance;
    } else {
      static_cast<float*>(distances)[at] =
          is_nan(distance) ? std::numeric_limits<float>::quiet_NaN() : static_cast<float>(distance);
    }
  }

  // The rows of y in a query's batch.
  BACKREEL_HOST_DEVICE Range candidates(int64_t query) const {
    const Range range = batch_y.rows_with(batch_x[query]);
    if (range.size() == 0 && needs_points) no_points.raise(batch_x[query], query);
    return range;
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

// Does once what each search of the same y would do again. The result is bytes that only the same backend
// reads, and it may hold no address.
struct PrepareParams {
  DType dtype;
  const void* y;  // Dense [points, features].
  int64_t points, features;
  MetricId metric;
  std::function<void*(int64_t bytes)> allocate;  // Called once, or not at all if no filter could use them.

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
