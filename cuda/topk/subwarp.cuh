#pragma once

#include <cstdint>

#include "cuda/primitives/warp.cuh"
#include "cuda/topk/compaction.cuh"
#include "cuda/topk/totals.h"

// Eight adjacent lanes, an octet, hold a run of up to 256 consecutive scores of one row. They take turns
// with packs of four, so that one load covers a cache line.
namespace backreel::detail::gpu::selection {

constexpr int kOctetLanes = 8;
constexpr int kPackScores = 4;
constexpr int kTurnScores = kOctetLanes * kPackScores;
constexpr int kOctetScores = 32 * kOctetLanes;

__device__ inline int octet_index() { return static_cast<int>(threadIdx.x / kOctetLanes); }

// Where this lane's first score lies in the run.
__device__ inline int lane_offset() { return static_cast<int>(threadIdx.x % kOctetLanes) * kPackScores; }

// How far a lane's score lies past its first.
__device__ constexpr int offset_of_bit(int bit) { return bit + ((bit & -kPackScores) * (kOctetLanes - 1)); }

// This lane's scores that lie before an offset, which may be outside the run.
__device__ inline uint32_t bits_before(int offset) {
  const auto inside = static_cast<unsigned>(min(max(offset, 0), kOctetScores));
  const int in_last_turn = min(max(static_cast<int>(inside % kTurnScores) - lane_offset(), 0), kPackScores);
  return bits_below((inside / kTurnScores * kPackScores) + in_last_turn);
}

// Numbers the scores that the lanes of an octet have marked, in order of position. The whole warp makes it.
class Numbering {
 public:
  __device__ explicit Numbering(uint32_t marked) : marked_(marked) {
    // Each pack's count takes a byte, so that one scan serves four packs.
    const uint32_t pairs = marked - ((marked >> 1) & 0x55555555);
    const uint32_t packs = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333);
    const Totals even = sum_over_octet(packs & 0x0f0f0f0f);
    const Totals odd = sum_over_octet((packs >> 4) & 0x0f0f0f0f);
    const uint32_t both = even.all + odd.all;
    const uint32_t earlier_turns = both * 0x01010100;
    before_even_ = earlier_turns + even.earlier;
    before_odd_ = earlier_turns + even.all + odd.earlier;
    count_ = static_cast<int>((earlier_turns >> 24) + (both >> 24));
  }

  // In the whole octet.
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

  __device__ static Totals sum_over_octet(uint32_t own) {
    const uint32_t running = inclusive_sum<kOctetLanes>(own);
    return {running - own, __shfl_sync(kWholeWarp, running, kOctetLanes - 1, kOctetLanes)};
  }

  uint32_t marked_, before_even_, before_odd_;
  int count_;
};

}  // namespace backreel::detail::gpu::selection
