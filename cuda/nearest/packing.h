#pragma once

#include <cstdint>

#include "core/kernels/host_device.h"
#include "cuda/primitives/alignment.h"

// The form in which the filter reads x and y: moved to their batch's centre, scaled, and rounded to f16.
// A query is stored times -2, and the last four columns hold squared lengths and their weights, so that the
// dot product of a query and a point is their squared distance.
namespace backreel::detail::gpu::search {

constexpr int kLengthColumns = 4;
// The features that move as one.
constexpr int kOctet = 8;
// The columns that a tensor core takes at once.
constexpr int kSliceColumns = 2 * kOctet;

// Rows are packed in tiles. A tile holds the first octet of each of its rows, then the second of each, and
// so on. Tensor cores read that as it is, and any run of slices is one run of bytes.
constexpr int kPackedTileRows = 128;
constexpr int kOctetRowsBytes = kPackedTileRows * kPackBytes;
constexpr int kSliceBytes = 2 * kOctetRowsBytes;

// A longer row, or one that is not finite, is left out. A point that is scores above kHighestBar.
constexpr float kLongestPackedRow = 0x1p14F;
constexpr float kHighestBar = kLongestPackedRow * kLongestPackedRow;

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
  BACKREEL_HOST_DEVICE char* octet(int row, int octet) const {
    return slice(row / kPackedTileRows, 0) + (int64_t{octet} * kOctetRowsBytes) +
           (int64_t{row % kPackedTileRows} * kPackBytes);
  }
};

}  // namespace backreel::detail::gpu::search
