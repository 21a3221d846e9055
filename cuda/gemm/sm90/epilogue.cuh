#pragma once

#include "cuda/gemm/sm90/shared_storage.cuh"

namespace backreel::detail::gpu::hopper {

// Takes a warpgroup's sums to global memory, a slot of shared memory at a time. They are the transpose of its
// 64 columns of the tile. The tensor map clips each store to the tile's rows and to the output's columns.
template <class T>
class Writer {
 public:
  __device__ Writer(const Job& job, Shared& shared, int warpgroup)
      : job_(job), warpgroup_(warpgroup), slots_(ptx::shared_address(shared.out[warpgroup])) {}

  // Moves the sums to other registers, which frees the tensor cores for the next tile at once. Of f32 only
  // half fit, so the first half is sent now.
  __device__ __forceinline__ void take(const Tile& tile, const ptx::WgmmaSums& sums) {
    if constexpr (kDefers) flush();
    map_ = &job_.operands(tile).out;
    is_f32_ = sizeof(T) == 4 || (tile.split == GmmParams::Split::depth && job_.depth_out_is_f32);
    column_ = block_column(tile) + (warpgroup_ * ptx::kWgmmaSide);
    row_ = tile.out_row;
    const int end_row = row_ + tile.rows;
    if (is_f32_) {
      end_row_ = min(end_row, row_ + (kMaxTileRows / 2));
      hold([&](int i) { return ptx::bits_of_accumulator(sums[i]); });
      flush();
      hold([&](int i) { return ptx::bits_of_accumulator(sums[kHeldWords + i]); });
    } else if constexpr (sizeof(T) == 2) {
      hold([&](int i) { return ptx::round_pair<T>(sums[2 * i], sums[(2 * i) + 1]); });
    }
    end_row_ = end_row;
    if constexpr (!kDefers) flush();
  }

  // Sends one slot of what it holds, if anything.
  __device__ __forceinline__ void make_progress() {
    if (kDefers && row_ < end_row_) send_slot();
  }

  // Shared memory must outlast the stores that read it.
  __device__ __forceinline__ void finish() {
    if constexpr (kDefers) flush();
    if (is_sender()) ptx::wait_for_store_sources<0>();
  }

 private:
  // With TF32 the registers are needed to turn boxes.
  static constexpr bool kDefers = sizeof(T) == 2;
  static constexpr int kHeldWords = std::extent_v<ptx::WgmmaSums> / 2;
  static constexpr int kSlotWords = sizeof(OutSlot) / 4 / ptx::kWarpgroupThreads;

  static __device__ bool is_sender() { return threadIdx.x % ptx::kWarpgroupThreads == 0; }

  template <class Word>
  __device__ __forceinline__ void hold(const Word& word) {
#pragma unroll
    for (int i = 0; i < kHeldWords; ++i) held_[i] = word(i);
  }

  __device__ __forceinline__ void flush() {
#pragma unroll 1
    while (row_ < end_row_) send_slot();
  }

  __device__ __forceinline__ void send_slot() {
    const uint32_t slot = slots_ + (slots_sent_++ % kOutSlots * sizeof(OutSlot));
    if constexpr (std::is_same_v<T, BFloat16>) activate_slot();
    if (is_sender()) ptx::wait_for_store_sources<kOutSlots - 1>();
    sync_warpgroup(warpgroup_);
    is_f32_ ? fill_with_f32(slot) : fill_with_pairs(slot);
    ptx::fence_shared_writes();
    sync_warpgroup(warpgroup_);
    if (is_sender()) store(slot);

    row_ += is_f32_ ? kBoxSide<float> : kBoxSide<uint16_t>;
    // Registers cannot be indexed, so the rest move up.
#pragma unroll
    for (int i = kSlotWords; i < kHeldWords; ++i) held_[i - kSlotWords] = held_[i];
  }

  // The sums are rounded already, so this gives the bits of a separate op.
  __device__ __forceinline__ void activate_slot() {
    if (!job_.finish.relu) return;
#pragma unroll
    for (int i = 0; i < kSlotWords; ++i) held_[i] = ptx::relu_of_bf16_pair(held_[i]);
    if (!job_.finish.square) return;
#pragma unroll
    for (int i = 0; i < kSlotWords; ++i) held_[i] = ptx::square_of_bf16_pair(held_[i]);
  }

  __device__ __forceinline__ void fill_with_pairs(uint32_t slot) const {
    const int lane = lane_index();
    const int chunk = (2 * warp_in_warpgroup()) + (lane / 8 % 2);
    const uint32_t line = slot + swizzled_offset((lane / 16 * 8) + (lane % 8), chunk);
#pragma unroll
    for (int i = 0; i < kSlotWords; i += 4) ptx::store_transposed(line + (4 * i * kBoxLineBytes), &held_[i]);
  }

  // The slot holds two boxes, side by side.
  __device__ __forceinline__ void fill_with_f32(uint32_t slot) const {
    constexpr int kSide = kBoxSide<float>;
    const int column = (16 * warp_in_warpgroup()) + (lane_index() / 4);
    const int box_offset = column / kSide * kBoxBytes<float>;
    const uint32_t first = slot + box_offset + swizzled_offset(2 * (lane_index() % 4), column % kSide / 4) +
                           (column % 4 * sizeof(float));
#pragma unroll
    for (int i = 0; i < kSlotWords; ++i) {
      // The swizzle is linear in XOR. Four addresses of their own would take registers that are not there.
      const uint32_t place = first ^ swizzled_offset(i % 2, i / 2 % 2 * 2);
      ptx::st_shared(place + (i / 4 * 8 * kBoxLineBytes), held_[i]);
    }
  }

  __device__ void store(uint32_t slot) const {
    ptx::store_box(*map_, ragged_corner(row_, end_row_, column_), slot);
    if (is_f32_) {
      ptx::store_box(*map_, ragged_corner(row_, end_row_, column_ + kBoxSide<float>),
                     slot + kBoxBytes<float>);
    }
    ptx::commit_stores();
  }

  const Job& job_;
  int warpgroup_;
  uint32_t slots_;
  unsigned slots_sent_ = 0;

  const TensorMap* map_ = nullptr;
  bool is_f32_ = sizeof(T) == 4;
  int column_ = 0, row_ = 0, end_row_ = 0;
  uint32_t held_[kHeldWords];
};

}  // namespace backreel::detail::gpu::hopper
