#pragma once

#include "cuda/gemm/sm90/shared_storage.cuh"
#include "cuda/primitives/pack.cuh"

// An epilogue for tiles whose columns are tokens. It rounds the accumulator, and hands it to a functor one
// token at a time, spread over a warp in whole vectors. So the functor is elementwise code with coalesced
// loads and stores. Warps need not wait for each other.
namespace backreel::detail::gpu::moe_sm90 {

using namespace gemm_sm90;

constexpr int kTokensPerWarp = ptx::kWgmmaM / kWarpgroupWarps;

// One token's results, in shared memory.
template <class T>
struct StagedRow {
  static constexpr int kBytes = kMaxTileRows * sizeof(T);

  const std::byte* data;
  int swizzle;

  template <int Count>
  __device__ Pack<T, Count> load(int first) const {
    return *reinterpret_cast<const Pack<T, Count>*>(data + ((first * sizeof(T)) ^ (swizzle * kPackBytes)));
  }
};

// `Rows` is made from the Gemm. It has begin(tile, first_row, end_row), and then on_row(row, end_row, index,
// staged) for each.
template <class Gemm, class Rows>
class RowEpilogue {
  using T = typename Gemm::Element;

 public:
  __device__ RowEpilogue(const Gemm& gemm, SharedStorage& shared, int warpgroup)
      : rows_(gemm),
        warpgroup_(warpgroup),
        buffer_(shared.out[warpgroup][0] + (warp_in_warpgroup() * kStagedTokens * StagedRow<T>::kBytes)) {}

  // Half of a warp's tokens go to shared memory at once, and the rest wait in registers.
  __device__ __forceinline__ void begin(const Tile& tile, const Accumulator& accumulator) {
    finish();
    const int first = dealt_column(warpgroup_) + (warp_in_warpgroup() * kTokensPerWarp);
    // Shuffled, so that the compiler knows the mainloop to be uniform.
    row_ = warp_shuffle(tile.column + first, 0);
    end_row_ = warp_shuffle(tile.column + min(first + kTokensPerWarp, int{tile.columns}), 0);
    index_ = 0;
    rows_.begin(tile, row_, end_row_);
    hold(accumulator, 0);
    stage();
    hold(accumulator, 1);
  }

  __device__ __forceinline__ void step() {
    if (row_ >= end_row_) return;
    if (index_ == kStagedTokens) stage();
    const int place = index_ % kStagedTokens;
    rows_.on_row(row_, end_row_, index_, StagedRow<T>{buffer_ + (place * StagedRow<T>::kBytes), place});
    ++row_;
    ++index_;
  }

  __device__ __forceinline__ void finish() {
#pragma unroll 1
    while (row_ < end_row_) step();
  }

 private:
  static constexpr int kStagedTokens = kTokensPerWarp / 2;
  static constexpr int kHeldWords = std::extent_v<Accumulator> / 4;
  static_assert(kWarpgroupWarps * kStagedTokens * StagedRow<T>::kBytes <= sizeof(SharedStorage::out[0]));

  __device__ __forceinline__ void hold(const Accumulator& accumulator, int half) {
#pragma unroll
    for (int i = 0; i < kHeldWords; ++i) {
      held_[i] = ptx::round_pair<T>(accumulator[(4 * i) + (2 * half)], accumulator[(4 * i) + (2 * half) + 1]);
    }
  }

  __device__ __forceinline__ void stage() const {
    const int place = lane_index() % kStagedTokens;
    const uint32_t first = ptx::shared_address(buffer_) + (place * StagedRow<T>::kBytes) +
                           (((lane_index() / kStagedTokens) ^ place) * kPackBytes);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHeldWords; i += 4) {
      ptx::stmatrix((first ^ (i % 8 * kPackBytes)) + (i / 8 * 8 * kPackBytes), &held_[i]);
    }
    __syncwarp();
  }

  Rows rows_;
  int warpgroup_;
  std::byte* buffer_;
  int row_ = 0, end_row_ = 0;
  unsigned index_ = 0;
  uint32_t held_[kHeldWords];
};

}  // namespace backreel::detail::gpu::moe_sm90
