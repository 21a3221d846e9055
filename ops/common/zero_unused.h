#pragma once

#include <cstdint>

#include "core/kernels/for_each_params.h"

namespace backreel::detail {

// Zeroes the rows that a forward pass skips in what it keeps for backward. On the tape nobody sees them, but
// another framework takes them for a result. `rows.unused(i)` is such a row, or negative.
template <class Rows, class Word>
struct ZeroUnused {
  static constexpr int kLanes = 32;

  Rows rows;
  Word* data;
  int64_t row_words;

  ForEachParams<ZeroUnused> over(int64_t count) const { return {*this, count * kLanes}; }

  template <class Body>
  void visit(Body body) const {
    body(*this);
  }

  BACKREEL_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t row = rows.unused(i / kLanes);
    if (row < 0) return;
    for (int64_t word = i % kLanes; word < row_words; word += kLanes) data[(row * row_words) + word] = 0;
  }
};

}  // namespace backreel::detail
