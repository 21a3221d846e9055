#pragma once

#include "cuda/gemm/sm90/shared_storage.cuh"

namespace backreel::detail::gpu::gemm_sm90 {

// Any activation of ops/gemm/activations.h, on the two bf16 elements of a word.
template <class Function>
__device__ uint32_t activate(Function function, uint32_t pair) {
  return ptx::round_pair<BFloat16>(function.value(__uint_as_float(pair << 16)),
                                   function.value(__uint_as_float(pair & 0xffff0000)));
}
__device__ inline uint32_t activate(Identity /*function*/, uint32_t pair) { return pair; }

// Where a tile goes. The map is ragged over the rows of all groups. If the output is transposed it is a plain
// map of [groups, columns, rows].
struct Output {
  const CUtensorMap* map;
  bool is_f32, is_transposed;
};

// The Hopper kernel's epilogue: rounds a warpgroup's accumulator, applies the activation, and stores it by
// TMA, one staging buffer at a time. The accumulator is the transpose of the warpgroup's 64 columns of
// the tile. The tensor map clips each store to the tile's rows and to the output's columns.
//
// Any epilogue has this constructor, `begin`, `step` and `finish`.
template <class Gemm, class Function>
class StoreEpilogue {
  using T = typename Gemm::Element;

 public:
  __device__ StoreEpilogue(const Gemm& gemm, SharedStorage& shared, int warpgroup)
      : gemm_(gemm), warpgroup_(warpgroup), buffers_(ptx::shared_address(shared.out[warpgroup])) {}

  // After a tile's mainloop. It moves the results to other registers, which frees the accumulator for the
  // next tile at once. Those are 64, so the first half of an f32 tile is stored now.
  __device__ __forceinline__ void begin(const Tile& tile, const Accumulator& accumulator) {
    if constexpr (kOverlaps) flush();
    const Output output = gemm_.output(tile);
    map_ = output.map;
    is_f32_ = sizeof(T) == 4 || output.is_f32;
    transposed_matrix_ = output.is_transposed ? tile.group : -1;
    column_ = block_column(tile) + (warpgroup_ * ptx::kWgmmaM);
    row_ = output.is_transposed ? tile.row : tile.out_row;
    const int end_row = row_ + tile.rows;
    if (is_f32_) {
      end_row_ = min(end_row, row_ + (kMaxTileRows / 2));
      hold([&](int i) { return ptx::bits_of_accumulator(accumulator[i]); });
      flush();
      hold([&](int i) { return ptx::bits_of_accumulator(accumulator[kHeldWords + i]); });
    } else if constexpr (sizeof(T) == 2) {
      hold([&](int i) { return ptx::round_pair<T>(accumulator[2 * i], accumulator[(2 * i) + 1]); });
    }
    end_row_ = end_row;
    if constexpr (!kOverlaps) flush();
  }

  // Inside the next tile's mainloop. It stores one buffer of what it holds, if anything.
  __device__ __forceinline__ void step() {
    if (kOverlaps && row_ < end_row_) store_buffer();
  }

  // After the last tile. Shared memory must outlast the stores that read it.
  __device__ __forceinline__ void finish() {
    if constexpr (kOverlaps) flush();
    if (is_issuer()) ptx::tma_store_wait<0>();
  }

 private:
  static_assert(std::is_same_v<T, BFloat16> || std::is_same_v<Function, Identity>);
  static_assert(std::is_empty_v<Function>, "an activation's constants would have to come in Params");
  // With TF32 the mainloop needs the registers, to transpose its operands.
  static constexpr bool kOverlaps = sizeof(T) == 2;
  static constexpr int kHeldWords = std::extent_v<Accumulator> / 2;
  static constexpr int kBufferWords = sizeof(StagingBuffer) / 4 / kWarpgroupThreads;

  static __device__ bool is_issuer() { return threadIdx.x % kWarpgroupThreads == 0; }

  __device__ bool is_transposed() const { return transposed_matrix_ >= 0; }

  template <class Word>
  __device__ __forceinline__ void hold(const Word& word) {
#pragma unroll
    for (int i = 0; i < kHeldWords; ++i) held_[i] = word(i);
  }

  __device__ __forceinline__ void flush() {
#pragma unroll 1
    while (row_ < end_row_) store_buffer();
  }

  __device__ __forceinline__ void store_buffer() {
    const uint32_t buffer = buffers_ + (buffers_stored_++ % kStagingBuffers * sizeof(StagingBuffer));
#pragma unroll
    for (int i = 0; i < kBufferWords; ++i) held_[i] = activate(Function{}, held_[i]);
    if (is_issuer()) ptx::tma_store_wait<kStagingBuffers - 1>();
    sync_warpgroup(warpgroup_);
    if (is_transposed()) {
      stage_transposed(buffer);
    } else {
      is_f32_ ? stage_f32(buffer) : stage_16_bits(buffer);
    }
    ptx::fence_proxy_async();
    sync_warpgroup(warpgroup_);
    if (is_issuer()) issue_store(buffer);

    row_ += is_f32_ ? Box<float>::kRows : Box<Half>::kRows;
    // Registers cannot be indexed, so the rest move up.
#pragma unroll
    for (int i = kBufferWords; i < kHeldWords; ++i) held_[i - kBufferWords] = held_[i];
  }

  __device__ __forceinline__ void stage_16_bits(uint32_t buffer) const {
    const int lane = lane_index();
    const int chunk = (2 * warp_in_warpgroup()) + (lane / 8 % 2);
    const uint32_t row = buffer + swizzled_offset((lane / 16 * 8) + (lane % 8), chunk);
#pragma unroll
    for (int i = 0; i < kBufferWords; i += 4) ptx::stmatrix_trans(row + (4 * i * kSwizzleBytes), &held_[i]);
  }

  // The buffer holds two boxes, side by side.
  __device__ __forceinline__ void stage_f32(uint32_t buffer) const {
    constexpr int kSide = Box<float>::kColumns;
    const int column = (16 * warp_in_warpgroup()) + (lane_index() / 4);
    const int box_offset = column / kSide * Box<float>::kBytes;
    const uint32_t first = buffer + box_offset + swizzled_offset(2 * (lane_index() % 4), column % kSide / 4) +
                           (column % 4 * sizeof(float));
#pragma unroll
    for (int i = 0; i < kBufferWords; ++i) {
      // The swizzle is linear in XOR, so one register serves for all four addresses.
      const uint32_t place = first ^ swizzled_offset(i % 2, i / 2 % 2 * 2);
      ptx::st_shared(place + (i / 4 * 8 * kSwizzleBytes), held_[i]);
    }
  }

  // For a transposed output, which is in the accumulator's own orientation.
  __device__ __forceinline__ void stage_transposed(uint32_t buffer) const {
    const int lane = lane_index();
    const int top = 16 * warp_in_warpgroup();
    if (is_f32_) {
      const uint32_t first = buffer + swizzled_offset(top + (lane / 4), lane % 4 / 2) + (lane % 2 * 8);
#pragma unroll
      for (int i = 0; i < kBufferWords; ++i) {
        ptx::st_shared((first ^ (i / 4 * 32)) + (i / 2 % 2 * 8 * kSwizzleBytes) + (i % 2 * 4), held_[i]);
      }
    } else {
      const uint32_t first = buffer + swizzled_offset(top + (lane % 16), lane / 16);
#pragma unroll
      for (int i = 0; i < kBufferWords; i += 4) ptx::stmatrix(first ^ (i / 4 * 32), &held_[i]);
    }
  }

  __device__ void issue_store(uint32_t buffer) const {
    const auto store = [&](int column, uint32_t box) {
      ptx::tma_store(*map_,
                     is_transposed() ? tma_coordinates(column, row_, transposed_matrix_)
                                     : ragged_coordinates(row_, end_row_, column),
                     __cvta_shared_to_generic(box));
    };
    store(column_, buffer);
    if (is_f32_) store(column_ + Box<float>::kColumns, buffer + Box<float>::kBytes);
    ptx::tma_store_commit();
  }

  const Gemm& gemm_;
  int warpgroup_;
  uint32_t buffers_;
  unsigned buffers_stored_ = 0;

  const CUtensorMap* map_ = nullptr;
  bool is_f32_ = sizeof(T) == 4;
  int transposed_matrix_ = -1;
  int column_ = 0, row_ = 0, end_row_ = 0;
  uint32_t held_[kHeldWords];
};

}  // namespace backreel::detail::gpu::gemm_sm90
