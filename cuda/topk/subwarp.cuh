#pragma once

#include <cstdint>

#include "cuda/primitives/warp.cuh"

// A subwarp of eight lanes holds a segment: up to 256 consecutive scores of one row. They are striped over
// the lanes in packs of four, so that one load covers a cache line.
namespace backreel::detail::gpu::topk {

constexpr int kSubwarpLanes = 8;
constexpr int kPackScores = 4;
constexpr int kLoadScores = kSubwarpLanes * kPackScores;
constexpr int kSegmentScores = 32 * kSubwarpLanes;

__device__ inline int subwarp_index() { return static_cast<int>(threadIdx.x / kSubwarpLanes); }

// Where this lane's first score lies in the segment.
__device__ inline int lane_offset() { return static_cast<int>(threadIdx.x % kSubwarpLanes) * kPackScores; }

// How far a lane's score lies past its first.
__device__ constexpr int offset_of_bit(int bit) { return bit + ((bit & -kPackScores) * (kSubwarpLanes - 1)); }

// The mask of this lane's scores before an offset, which may lie outside the segment.
__device__ inline uint32_t bits_before(int offset) {
  const auto inside = static_cast<unsigned>(min(max(offset, 0), kSegmentScores));
  const int in_last_load = min(max(static_cast<int>(inside % kLoadScores) - lane_offset(), 0), kPackScores);
  return bits_below((inside / kLoadScores * kPackScores) + in_last_load);
}

// An exclusive scan of a subwarp's marked scores, in order of position. The whole warp constructs it.
class MarkScan {
 public:
  __device__ explicit MarkScan(uint32_t marked) : marked_(marked) {
    // Each pack's count takes a byte, so that one scan serves four packs.
    const uint32_t pairs = marked - ((marked >> 1) & 0x55555555);
    const uint32_t packs = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333);
    const PrefixSum even = scan_subwarp(packs & 0x0f0f0f0f);
    const PrefixSum odd = scan_subwarp((packs >> 4) & 0x0f0f0f0f);
    const uint32_t both = even.total + odd.total;
    const uint32_t earlier_loads = both * 0x01010100;
    before_even_ = earlier_loads + even.exclusive;
    before_odd_ = earlier_loads + even.total + odd.exclusive;
    count_ = static_cast<int>((earlier_loads >> 24) + (both >> 24));
  }

  // In the whole subwarp.
  __device__ int count() const { return count_; }

  // Calls visit(bit, number) for this lane's marked scores.
  template <class Visitor>
  __device__ void for_each(const Visitor& visit) const {
    for (uint32_t left = marked_; left != 0;) {
      const int bit = 31 - __clz(left);
      left ^= 1U << bit;
      visit(bit,
            before_pack(static_cast<unsigned>(bit) / kPackScores) + __popc(left >> (bit & -kPackScores)));
    }
  }

  // This lane's marks whose numbers are below `limit`.
  __device__ uint32_t first(int limit) const {
    if (limit >= count_) return marked_;
    uint32_t kept = 0;
    if (limit > 0) for_each([&](int bit, int number) { kept |= number < limit ? 1U << bit : 0; });
    return kept;
  }

 private:
  __device__ int before_pack(unsigned pack) const {
    return static_cast<int>(((pack % 2 == 0 ? before_even_ : before_odd_) >> (pack / 2 * 8)) & 0xff);
  }

  __device__ static PrefixSum scan_subwarp(uint32_t own) {
    const uint32_t running = inclusive_sum<kSubwarpLanes>(own);
    return {running - own, __shfl_sync(kFullMask, running, kSubwarpLanes - 1, kSubwarpLanes)};
  }

  uint32_t marked_, before_even_, before_odd_;
  int count_;
};

}  // namespace backreel::detail::gpu::topk
