#pragma once

#include <cstdint>

#include "core/kernels/host_device.h"
#include "cuda/primitives/alignment.h"

// The layout in which the filter reads x and y: centred and scaled by batch, and rounded to f16. A query is
// stored times -2, and the last four columns hold squared lengths and their weights, so that the dot product
// of a query and a point is their squared distance. For cosine, rows are normalized first.
namespace backreel::detail::gpu::nearest {

constexpr int kLengthColumns = 4;
// A chunk of a row is one 16-byte vector of f16.
constexpr int kChunkColumns = 8;
// A slice is the K of one tensor core instruction.
constexpr int kSliceColumns = 2 * kChunkColumns;

// Rows are packed in tiles. A tile holds the first chunk of each of its rows, then the second of each, and so
// on. Tensor cores read that layout directly, and consecutive slices are contiguous.
constexpr int kPackedTileRows = 128;
constexpr int kChunkStride = kPackedTileRows * kPackBytes;
constexpr int kSliceBytes = 2 * kChunkStride;

// A row that is longer, or not finite, is excluded. An excluded point scores above kMaxThreshold.
constexpr float kMaxPackedLength = 0x1p14F;
constexpr float kMaxThreshold = kMaxPackedLength * kMaxPackedLength;

// Normalized rows are scaled by this. More would magnify the rounding of the f64 cosine beyond the bound.
constexpr float kCosineScale = 0x1p11F;

// For inner products a query is not centred, and gets a fixed length. In place of the squared lengths the
// score has an offset, which keeps it positive. A longer point scores 0, and so is always a candidate.
constexpr float kProductQueryLength = 0x1p12F;
constexpr float kMaxProductLength = 0x1p13F;
constexpr float kProductOffset = 4 * kProductQueryLength * kMaxProductLength;

// In a smaller batch every point is a candidate.
constexpr int kMinFilteredPoints = 16;

constexpr int64_t packed_slices(int64_t features) {
  return divide_up(features + kLengthColumns, kSliceColumns);
}

struct PackedRows {
  char* bytes;
  int slices;

  BACKREEL_HOST_DEVICE char* slice(int64_t tile, int slice) const {
    return bytes + (((tile * slices) + slice) * kSliceBytes);
  }
  BACKREEL_HOST_DEVICE char* chunk(int row, int chunk) const {
    return slice(row / kPackedTileRows, 0) + (int64_t{chunk} * kChunkStride) +
           (int64_t{row % kPackedTileRows} * kPackBytes);
  }
};

}  // namespace backreel::detail::gpu::nearest
