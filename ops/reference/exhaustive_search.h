#pragma once

#include <backreel/knn.h>

#include <cstdint>
#include <span>

namespace backreel::reference {

// The rows of the points that one query may choose from.
struct Candidates {
  int64_t begin, end;

  bool operator==(const Candidates&) const = default;
};

// Computes each query's distance to all its candidates, summing in feature order. The lowest index wins a
// tie, and any number beats NaN. Both tensors are dense f64 [rows, F] on the CPU.
Knn exhaustive_search(const Tensor& queries, const Tensor& points, std::span<const Candidates> candidates,
                      int64_t k, Metric metric, bool exclude_self);

}  // namespace backreel::reference
