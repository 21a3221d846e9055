#pragma once

#include <backreel/dtype.h>

#include <array>
#include <limits>

#include "core/kernels/host_device.h"

namespace backreel::detail {

// Draws a row with a chance in proportion to its weight. Level 0 holds the weights, and a node above it holds
// the sum of its children, added in order. Zeros pad each level.
struct WeightTree {
  static constexpr int kFanOut = 16;
  // One task or block weighs this many rows, and fills the nodes over them in the levels below kTileLevels.
  static constexpr int kTileRows = kFanOut * kFanOut;
  static constexpr int kTileLevels = 3;

  int64_t rows;
  int levels = 0;                       // The last has kFanOut nodes.
  std::array<int64_t, 18> starts = {};  // Of each level, and then the count of all nodes.
  double* nodes = nullptr;

  explicit WeightTree(int64_t row_count) : rows(row_count) {
    int64_t count = round_up(rows, kTileRows);
    for (; levels < kTileLevels || size(levels - 1) > kFanOut; ++levels) {
      starts[levels + 1] = starts[levels] + count;
      count = round_up(count / kFanOut, kFanOut);
    }
  }

  int64_t tiles() const { return size(0) / kTileRows; }
  BACKREEL_HOST_DEVICE int64_t size(int level) const { return starts[level + 1] - starts[level]; }
  BACKREEL_HOST_DEVICE double* at(int level, int64_t node) const { return nodes + starts[level] + node; }

  static BACKREEL_HOST_DEVICE double sum_of_children(const double* first) {
    double sum = 0;
    for (int child = 0; child < kFanOut; ++child) sum += first[child];
    return sum;
  }

  BACKREEL_HOST_DEVICE void fill(int level, int64_t node) const {
    *at(level, node) = sum_of_children(at(level - 1, node * kFanOut));
  }

  // `fraction` is in [0, 1). The draw is uniform if every weight is 0. Otherwise it enters only nodes that
  // have weight, even where rounding leaves the target beyond the last child.
  BACKREEL_HOST_DEVICE int64_t draw(double fraction) const {
    const double total = sum_of_children(at(levels - 1, 0));
    if (total == 0) return static_cast<int64_t>(fraction * static_cast<double>(rows));
    double target = fraction * total;
    int64_t node = 0;
    for (int level = levels - 1; level >= 0; --level) {
      const int64_t first = node * kFanOut;
      double rest = target;
      // No early exit, so that a GPU loads all the children at once.
      for (int child = 0; child < kFanOut; ++child) {
        const double weight = *at(level, first + child);
        const bool enters = weight > 0 && rest >= 0;
        node = enters ? first + child : node;
        target = enters ? rest : target;
        rest -= weight;
      }
    }
    return node;
  }
};

// k-means++. Each centre is a row of x, whose weight is its squared distance, as `nearest` defines that, to
// the nearest centre so far.
struct SeedParams {
  DType dtype;
  const void* x;  // Dense [weights.rows, features], and not empty.
  int64_t features, clusters;
  const double* fractions;  // [clusters]: uniform in [0, 1).
  WeightTree weights;       // All 0 at the start, so the first draw is uniform.
  void* centres;            // [clusters, features]

  // A row's distance to the centres before this one.
  BACKREEL_HOST_DEVICE double weight_before(int64_t centre, int64_t row) const {
    return centre == 0 ? std::numeric_limits<double>::infinity() : *weights.at(0, row);
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
