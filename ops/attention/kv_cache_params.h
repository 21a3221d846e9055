#pragma once

#include <backreel/dtype.h>

#include <array>

#include "ops/common/index_view.h"

namespace backreel::detail {

// Copies x [batch, tokens, groups, width] into the cache, from each sequence's length on.
struct AppendToCacheParams {
  struct Operand {
    void* data;
    std::array<int64_t, 4> strides;

    // A row is one group of one token.
    template <class T>
    BACKREEL_HOST_DEVICE T* row(int64_t sequence, int64_t token, int64_t group) const {
      return static_cast<T*>(data) + (sequence * strides[0]) + (token * strides[1]) + (group * strides[2]);
    }
  };

  DType dtype;
  Operand cache, x;
  int64_t batch, tokens, groups, width;
  BoundedIndices lengths;

  BACKREEL_HOST_DEVICE int64_t rows() const { return batch * tokens * groups; }

  // A sequence with a bad length keeps what it had.
  template <class T>
  BACKREEL_HOST_DEVICE void copy(int64_t row, int64_t first, int64_t end) const {
    const int64_t sequence = row / groups / tokens;
    const int64_t token = row / groups % tokens;
    const int64_t length = lengths[sequence];
    if (length != lengths.values[sequence]) return;
    const T* from = x.row<T>(sequence, token, row % groups);
    T* to = cache.row<T>(sequence, length + token, row % groups);
    for (int64_t i = first; i < end; ++i) to[i * cache.strides[3]] = from[i * x.strides[3]];
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
