#pragma once

#include <numbers>
#include <utility>

#include "cuda/primitives/alignment.h"
#include "cuda/primitives/ptx.cuh"
#include "cuda/primitives/warp.cuh"

// Tiles of 16-bit elements in shared memory, and tiles of f32 in a warp's registers.
namespace backreel::detail::gpu::attention_parts {

constexpr int kStep = 16;  // The side of a fragment.
constexpr int kChunk = 8;  // Elements in 16 bytes.
// Keys in forward, and rows in backward, between promotions. Truncation then costs under an eighth of an ulp
// of f16.
constexpr int kPromotionInterval = 16384;

// Exponents are in base 2.
__device__ inline float log2_scale(double scale) {
  return static_cast<float>(scale) * std::numbers::log2e_v<float>;
}

// Whether scale * (score - max) may be one fma, with the scaled max as its addend. That is then rounded by at
// most 2^-17, which is no more than the score itself. A larger max is subtracted first.
__device__ inline bool is_foldable(float max, float log2_scale) { return fabsf(max * log2_scale) < 128; }

// In mma.sync's layout, and for 16 rows wgmma's: a lane has every 8th row from lane / 4, and of each 8
// columns the pair at lane % 4.
template <int Rows, int Columns>
struct Accumulator {
  static constexpr int kOwnRows = Rows / 8, kOwnPairs = Columns / 8;
  float values[Rows * Columns / kWarpThreads];

  static __device__ int row(int i) { return (8 * i) + (lane_index() / 4); }
  static __device__ int column(int j) { return (8 * j) + (lane_index() % 4 * 2); }
  static constexpr __device__ int own_row_of(int index) {
    return (index / (4 * kOwnPairs) * 2) + (index / 2 % 2);
  }

  __device__ float* pair(int i, int j) { return values + (((i / 2 * kOwnPairs) + j) * 4) + (i % 2 * 2); }

  // Calls body(i, j, pair(i, j)).
  __device__ void for_each_pair(const auto& body) {
#pragma unroll
    for (int j = 0; j < kOwnPairs; ++j) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) body(i, j, pair(i, j));
    }
  }

  __device__ void scale_rows(const float (&factors)[kOwnRows]) {
    for_each_pair([&](int i, int /*j*/, float* two) {
      two[0] *= factors[i];
      two[1] *= factors[i];
    });
  }

  // Sets an own row to `fill` outside columns [begin, end).
  __device__ void mask(int i, int begin, int end, float fill) {
    const auto own_before = [](int limit) {
      const int distance = limit - column(0);
      return bits_below((2 * (distance >> 3)) + min(distance & 7, 2));
    };
    const uint32_t kept = own_before(end) & ~own_before(begin);
#pragma unroll
    for (int j = 0; j < 2 * kOwnPairs; ++j) {
      if (!has_bit(kept, j)) pair(i, j / 2)[j % 2] = fill;
    }
  }

  // The square at this row and column, as the left operand of a GEMM.
  template <class T>
  __device__ ptx::Fragment rounded(int row, int column) {
    ptx::Fragment fragment;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const float* two = pair((row / 8) + (r % 2), (column / 8) + (r / 2));
      fragment.registers[r] = ptx::round_pair<T>(two[0], two[1]);
    }
    return fragment;
  }
};

// Rows of `Width` elements from an address that is a multiple of 128. Their 16-byte chunks are swizzled, so
// that those of 8 rows lie in different banks.
template <class T, int Width>
struct SharedTile {
  static constexpr int kRowBytes = Width * sizeof(T);
  static constexpr int kChunks = Width / kChunk;
  uint32_t address;

  // For a multiple of 8.
  __device__ SharedTile from_row(int row) const { return {address + (row * kRowBytes)}; }

  // A block starts to fill it from `source(row)`, with zeros past `width` and outside rows [begin, end).
  template <int Rows, int Threads>
  __device__ void gather(int begin, int end, int width, const auto& source) const {
    const int own_row = threadIdx.x / kChunks;
    const int column = threadIdx.x % kChunks * kChunk;
    const unsigned count = column < width ? end - begin : 0;
#pragma unroll
    for (int pass = 0; pass < Rows; pass += Threads / kChunks) {
      ptx::cp_async(at(own_row, column, pass, 0), source(pass + own_row) + column,
                    static_cast<unsigned>(pass + own_row - begin) < count ? kPackBytes : 0);
    }
  }

  // The same from rows that are `stride` apart. Stepping a pointer takes half the instructions.
  template <int Rows, int Threads>
  __device__ void load(int begin, int end, int width, const T* first, int64_t stride) const {
    const T* next = first + (threadIdx.x / kChunks * stride);
    gather<Rows, Threads>(begin, end, width, [&](int /*row*/) {
      asm volatile("" : "+l"(next));  // Or the compiler would keep each row's offset in registers.
      return std::exchange(next, next + (Threads / kChunks * stride));
    });
  }

  // The square at this row and column, as four 8x8 matrices that go down first, or across first.
  template <bool Transpose, bool DownFirst>
  __device__ ptx::Fragment fragment(int row, int column) const {
    const int lane = lane_index();
    const int down = DownFirst ? lane / 8 % 2 : lane / 16;
    const int across = DownFirst ? lane / 16 : lane / 8 % 2;
    return ptx::ldmatrix<Transpose>(at((8 * down) + (lane % 8), kChunk * across, row, column));
  }

  // Rounds a warp's accumulator into these rows, and copies them out in whole chunks to `target(row)`, which
  // is null for a row to leave out.
  template <int Rows>
  __device__ void store_through(Accumulator<Rows, Width>& values, int width, const auto& target) const {
    __syncwarp();
    values.for_each_pair([&](int i, int j, const float* two) {
      ptx::st_shared(at(values.row(0), values.column(0), 8 * i, 8 * j), ptx::round_pair<T>(two[0], two[1]));
    });
    __syncwarp();
    const int column = lane_index() % kChunks * kChunk;
#pragma unroll 2
    for (int row = lane_index() / kChunks; row < Rows; row += kWarpThreads / kChunks) {
      T* to = target(row);
      if (to == nullptr || column >= width) continue;
      *reinterpret_cast<uint4*>(to + column) =
          *static_cast<uint4*>(__cvta_shared_to_generic(at(row, column, 0, 0)));
    }
  }

 private:
  // A position is a lane's own part plus a common one, with no bit in both. Kept apart, most of the common
  // part becomes the instruction's offset.
  __device__ uint32_t at(unsigned own_row, unsigned own_column, unsigned row, unsigned column) const {
    const uint32_t own = address + (own_row * kRowBytes) + ((own_column * 2) ^ (own_row % 8 * kPackBytes));
    return (own ^ (column * 2 % 128) ^ (row % 8 * kPackBytes)) + (row * kRowBytes) + (column / 64 * 128);
  }
};

// Calls body<Index>() for a position in a list of `Count` shapes.
template <int Count, class Body>
void visit_shape(int index, const Body& body) {
  if constexpr (Count > 0) {
    index == Count - 1 ? body.template operator()<Count - 1>() : visit_shape<Count - 1>(index, body);
  }
}

}  // namespace backreel::detail::gpu::attention_parts
