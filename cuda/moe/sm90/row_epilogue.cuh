#pragma once

#include "cuda/gemm/sm90/shared_storage.cuh"
#include "cuda/primitives/pack.cuh"

// An epilogue for tiles whose columns are tokens. It rounds the accumulator, and hands it to a functor a
// token or two at a time, spread over a warp in whole vectors. So the functor is elementwise code with
// coalesced loads and stores. Warps need not wait for each other.
namespace backreel::detail::gpu::moe_sm90 {

using namespace gemm_sm90;

constexpr int kTokensPerWarp = ptx::kWgmmaM / kWarpgroupWarps;

// Half of a warp's tokens, in shared memory.
template <class T>
struct StagedRows {
  static constexpr unsigned kRows = kTokensPerWarp / 2;
  static constexpr int kRowBytes = kMaxTileRows * sizeof(T);

  std::byte* data;

  // `row` counts through all of the warp's.
  __device__ std::byte* at(unsigned row, unsigned vector) const {
    return data + (row % kRows * kRowBytes) + ((vector ^ (row % kRows)) * kPackBytes);
  }
  __device__ RawPack<T> load(unsigned row, unsigned vector) const {
    return RawPack<T>::load(reinterpret_cast<const T*>(at(row, vector)));
  }
};

// `Rows` is made from the Gemm. For each tile it gets begin(tile, first_row, count), and then step(index,
// count, staged) for every kRowsPerStep of the warp's `count` rows, from an index of -kRowsAhead.
template <class Gemm, class Rows>
class RowEpilogue {
  using T = typename Gemm::Element;
  using Staged = StagedRows<T>;

 public:
  __device__ RowEpilogue(const Gemm& gemm, SharedStorage& shared, int warpgroup)
      : rows_(gemm),
        warpgroup_(warpgroup),
        staged_{shared.out[warpgroup][0] + (warp_in_warpgroup() * Staged::kRows * Staged::kRowBytes)} {}

  // Half of a warp's tokens go to shared memory at once, and the rest wait in registers.
  __device__ __forceinline__ void begin(const Tile& tile, const Accumulator& accumulator) {
    finish();
    const int first = dealt_column(warpgroup_) + (warp_in_warpgroup() * kTokensPerWarp);
    // Shuffled, so that the compiler knows the mainloop to be uniform.
    count_ = warp_shuffle(min(tile.columns - first, kTokensPerWarp), 0);
    stages_ = warp_shuffle(steps_of<T>(tile), 0);
    index_ = count_ > 0 ? -Rows::kRowsAhead : 0;
    credit_ = warpgroup_ * stages_ / kConsumers;
    if (count_ > 0) rows_.begin(tile, tile.column + first, count_);
    hold(accumulator, 0);
    stage();
    hold(accumulator, 1);
  }

  // The work is spread evenly over the next tile's stages, and the warpgroups take turns. All blocks begin a
  // tile at about the same time, and together they would ask for more than memory can give.
  __device__ __forceinline__ void step() {
    credit_ += kSteps;
    if (credit_ < stages_) return;
    credit_ -= stages_;
    if (index_ < count_) advance();
  }

  __device__ __forceinline__ void finish() {
#pragma unroll 1
    while (index_ < count_) advance();
  }

 private:
  static constexpr int kSteps = (kTokensPerWarp + Rows::kRowsAhead) / Rows::kRowsPerStep;
  static constexpr int kHeldWords = std::extent_v<Accumulator> / 4;
  static_assert(kWarpgroupWarps * Staged::kRows * Staged::kRowBytes <= sizeof(SharedStorage::out[0]));

  __device__ __forceinline__ void advance() {
    if (index_ == Staged::kRows) stage();
    rows_.step(index_, count_, staged_);
    index_ += Rows::kRowsPerStep;
  }

  __device__ __forceinline__ void hold(const Accumulator& accumulator, int half) {
#pragma unroll
    for (int i = 0; i < kHeldWords; ++i) {
      held_[i] = ptx::round_pair<T>(accumulator[(4 * i) + (2 * half)], accumulator[(4 * i) + (2 * half) + 1]);
    }
  }

  __device__ __forceinline__ void stage() const {
    const uint32_t first = ptx::shared_address(staged_.at(lane_index(), lane_index() / Staged::kRows));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHeldWords; i += 4) {
      ptx::stmatrix((first ^ (i % 8 * kPackBytes)) + (i / 8 * 8 * kPackBytes), &held_[i]);
    }
    __syncwarp();
  }

  Rows rows_;
  int warpgroup_;
  Staged staged_;
  int count_ = 0, index_ = 0, stages_ = 0, credit_ = 0;
  uint32_t held_[kHeldWords];
};

}  // namespace backreel::detail::gpu::moe_sm90
