#pragma once

#include <backreel/dtype.h>

#include <cuda.h>

#include <array>
#include <cstdint>

#include "ops/common/index_view.h"
#include "ops/gemm/matrix.h"

// Describes tensors to Hopper's copy engine (TMA). It moves square boxes, whose lines are 128 bytes long. In
// shared memory a box starts on a multiple of 1024 bytes, and its lines are swizzled.
namespace backreel::detail::gpu {

using TensorMap = CUtensorMap;
using BoxCorner = std::array<int, 4>;

constexpr int kBoxLineBytes = 128;
template <class T>
constexpr int kBoxSide = kBoxLineBytes / sizeof(T);
template <class T>
constexpr int kBoxBytes = kBoxSide<T> * kBoxLineBytes;

// Where a box keeps a 16-byte chunk of a line.
BACKREEL_HOST_DEVICE int swizzled_offset(int line, int chunk) {
  return (line * kBoxLineBytes) + ((chunk ^ (line & 7)) * 16);
}

// Loads may round f32 to the nearest TF32 on the way. Tensor cores would only drop the bits.
enum class Rounding { none, to_tf32 };

// For a batch of matrices, each of `lines` lines of `length` adjacent elements.
TensorMap map_of_batch(const Matrices& matrices, DType dtype, int64_t count, int64_t lines, int64_t length,
                       Rounding rounding);

BACKREEL_HOST_DEVICE BoxCorner corner_in_batch(int matrix, int line, int position) {
  return {position, line, matrix, 0};
}

// For one matrix in which each copy sets its own last line, so that one map serves groups of any sizes.
//
// The axis of lines claims to be kRaggedLines long, and a box is placed so that this axis ends with its last
// line. Two more axes undo the displacement: one steps forward by lines, and the other has a stride that
// wraps around 2^64 to step back by kRaggedLines. The device is from Triton's ragged descriptors.
TensorMap ragged_map(const Matrices& matrix, DType dtype, int64_t length, Rounding rounding);

constexpr int kRaggedLines = 1 << 30;

// For a box that starts at `line` and sees nothing from `end_line` on.
BACKREEL_HOST_DEVICE BoxCorner ragged_corner(int line, int end_line, int position) {
  return {position, kRaggedLines - (end_line - line), end_line, kRaggedLines};
}

}  // namespace backreel::detail::gpu
