#pragma once

#include <backreel/dtype.h>

#include <array>

#include "ops/common/index_view.h"

namespace backreel::detail {

// Copies x [batch, tokens, groups, width] into its cache, from each sequence's length on.
struct CacheAppend {
  struct Operand {
    void* data;
    std::array<int64_t, 4> strides;

    // A row is one group of one token.
    template <class T>
    BACKREEL_HOST_DEVICE T* row(int64_t sequence, int64_t token, int64_t group) const {
      return static_cast<T*>(data) + (sequence * strides[0]) + (token * strides[1]) + (group * strides[2]);
    }
  };

  Operand cache, x;
  int64_t batch, tokens, groups, width;
  BoundedIndices lengths;

  BACKREEL_HOST_DEVICE int64_t rows() const { return batch * tokens * groups; }

  // `to` is for a length of 0.
  template <class T>
  struct Row {
    int64_t sequence;
    const T* from;
    T* to;
  };
  template <class T>
  BACKREEL_HOST_DEVICE Row<T> locate(int64_t row) const {
    const int64_t sequence = row / groups / tokens;
    const int64_t token = row / groups % tokens;
    return {sequence, x.row<T>(sequence, token, row % groups), cache.row<T>(sequence, token, row % groups)};
  }

  // Null for a sequence with a bad length, which keeps what it had.
  template <class T>
  BACKREEL_HOST_DEVICE T* destination(const Row<T>& row) const {
    const int64_t length = lengths[row.sequence];
    return length == lengths.values[row.sequence] ? row.to + (length * cache.strides[1]) : nullptr;
  }
};

// Appends to one cache, or to two that do not overlap. The second is absent if it has no rows.
struct AppendToCacheParams {
  DType dtype;
  std::array<CacheAppend, 2> appends;

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
