#pragma once

#include <backreel/nearest.h>

#include <cstdint>
#include <span>

namespace backreel::reference {

// The rows of the points that one query may choose from. There is at least one.
struct Candidates {
  int64_t begin, end;

  bool operator==(const Candidates&) const = default;
};

// Computes each query's distance to all its candidates, summing in feature order. The lowest index wins a
// tie, and any number beats NaN. Both tensors are dense f64 [rows, F] on the CPU.
Nearest exhaustive_search(const Tensor& queries, const Tensor& points,
                          std::span<const Candidates> candidates);

}  // namespace backreel::reference
