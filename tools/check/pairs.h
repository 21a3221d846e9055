#pragma once

#include <backreel/knn.h>

#include <functional>

#include "tools/check/common.h"

namespace checker {

// Each query with each point that was chosen for it. Values come from the reference, and each has the scale
// by which its error is judged.
class Pairs {
 public:
  struct Scaled {
    Tensor values, scale;
  };

  // `chosen` is [N] or [N, k], and holds rows of y, or -1 for none.
  Pairs(Tensor x, Tensor y, const Tensor& chosen, br::Metric metric);

  // Shaped like `chosen`.
  Scaled distances() const;
  // Those of x and y.
  std::pair<Scaled, Scaled> gradients(const Tensor& ddistances) const;

 private:
  // Some of the pairs, in f64. To the reference, each is a batch of its own.
  struct Chunk {
    Tensor positions, queries, points;  // In `chosen`, x and y.
    Tensor x, y;                        // [pairs, F]
    br::KnnOptions options;
  };

  void for_each_chunk(const std::function<void(const Chunk&)>& visit) const;

  Tensor x_, y_, chosen_;
  br::Metric metric_;
};

}  // namespace checker
