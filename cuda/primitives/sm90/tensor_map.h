#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <initializer_list>

#include "cuda/primitives/mma_types.h"

// Describes tensors, and the tiles that move at once, to the Tensor Memory Accelerator (TMA).
namespace backreel::detail::gpu {

using TmaCoordinates = std::array<int, 4>;

// Every tile uses the 128-byte swizzle, so its rows are this long and it starts on a multiple of 1024 bytes.
constexpr int kSwizzleBytes = 128;
constexpr int kTileAlignment = 8 * kSwizzleBytes;

// Where a tile keeps a 16-byte chunk of a row.
BACKREEL_HOST_DEVICE int swizzled_offset(int row, int chunk) {
  return (row * kSwizzleBytes) + ((chunk ^ (row & 7)) * 16);
}

// Loads may round f32 to the nearest TF32 on the way. Tensor cores would only drop the bits.
enum class Rounding { none, to_tf32 };

// A TmaTile's description at run time.
struct TmaBox {
  CUtensorMapDataType type;
  uint32_t columns, rows;
};

// What one TMA copy moves. A row is contiguous in global memory.
template <MmaElement T, int Rows>
struct TmaTile {
  static_assert(Rows % 8 == 0 && Rows <= 256, "a tile is whole swizzle patterns, and at most 256 rows");
  using Element = T;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = kSwizzleBytes / sizeof(T);
  static constexpr int kBytes = Rows * kSwizzleBytes;

  static constexpr TmaBox box(Rounding rounding = Rounding::none) {
    if (sizeof(T) == 2) return {CU_TENSOR_MAP_DATA_TYPE_UINT16, kColumns, kRows};
    const bool rounds = rounding == Rounding::to_tf32;
    return {rounds ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32, kColumns, kRows};
  }
};

struct TmaAxis {
  int64_t size, stride;  // In elements.
  uint32_t box = 1;      // How much of the axis a tile has.
};

// For rows of `columns` elements, along up to four more axes. The product of their boxes is a tile's rows.
CUtensorMap make_tensor_map(const TmaBox& box, const void* data, int64_t columns,
                            std::initializer_list<TmaAxis> axes);

// A batch of row-major matrices. Strides are in elements, and they and `data` are multiples of 16 bytes.
struct TmaTensor {
  const void* data;
  int64_t rows, columns, row_stride;
  int64_t count = 1, batch_stride = 0;
};

CUtensorMap make_tensor_map(const TmaBox& box, const TmaTensor& tensor);

BACKREEL_HOST_DEVICE TmaCoordinates tma_coordinates(int row, int column, int matrix = 0) {
  return {column, row, matrix, 0};
}

// For one matrix in which each copy sets its own last row, so that one map serves groups of any sizes.
//
// The axis of rows claims to be kRaggedRows long, and a tile is placed so that this axis ends with its last
// row. Two more axes undo the displacement: one steps forward by rows, and the other has a stride that wraps
// around 2^64 to step back by kRaggedRows. The idea is from Triton's ragged descriptors.
CUtensorMap make_ragged_map(const TmaBox& box, const void* data, int64_t columns, int64_t row_stride);
// The same for dense [rows, heads, columns], where a tile has one head.
CUtensorMap make_ragged_heads_map(const TmaBox& box, const void* data, int64_t heads, int64_t columns);

constexpr int kRaggedRows = 1 << 30;

// For a tile that starts at `row` and sees nothing from `end_row` on.
BACKREEL_HOST_DEVICE TmaCoordinates ragged_coordinates(int row, int end_row, int column) {
  return {column, kRaggedRows - (end_row - row), end_row, kRaggedRows};
}

BACKREEL_HOST_DEVICE std::array<int, 5> ragged_heads_coordinates(int row, int end_row, int head) {
  const TmaCoordinates at = ragged_coordinates(row, end_row, 0);
  return {at[0], head, at[1], at[2], at[3]};
}

}  // namespace backreel::detail::gpu
