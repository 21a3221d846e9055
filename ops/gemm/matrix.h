#pragma once

#include <backreel/dtype.h>

#include <cstdint>

#include "core/kernels/host_device.h"

namespace backreel::detail {

// A batch of matrices with unit stride along rows or along columns, as BLAS wants. Strides are in elements.
struct Matrices {
  const void* data;
  int64_t batch_stride;
  int64_t leading_stride;
  bool column_major;

  BACKREEL_HOST_DEVICE int64_t offset(int64_t row, int64_t column) const {
    return column_major ? (column * leading_stride) + row : (row * leading_stride) + column;
  }
};

// Whether every row, or column if column-major, starts on a multiple of 16 bytes.
inline bool is_16_byte_aligned(const Matrices& matrices, DType dtype) {
  const size_t strides = (matrices.leading_stride | matrices.batch_stride) * element_size(dtype);
  return (reinterpret_cast<uintptr_t>(matrices.data) | strides) % 16 == 0;
}

// One GEMM of a batch or a grouped GEMM: out [m, n] = a [m, k] times b [k, n]. The offsets locate the three,
// and the output is dense.
struct GemmProblem {
  int64_t a_offset, b_offset, out_offset;
  int64_t m, n, k;
};

}  // namespace backreel::detail
