#pragma once

#include <cmath>
#include <cstdint>

#include "ops/common/range.h"

namespace backreel::detail::gpu::topk {

// The stratified sample from which a window's threshold is estimated. It affects speed, never the result.
class Sample {
 public:
  // A run is adjacent scores that are sampled together: in f32, one memory access fetches them all anyway.
  static constexpr uint32_t kRun = 16;
  static constexpr int kPerThread = 4;  // Adjacent scores that one thread loads.
  static constexpr int kMaxSize = 4096;

  // The window starts `misalignment` scores past a cache line. Its size and `max_size` are 256 or more.
  BACKREEL_HOST_DEVICE Sample(Range window, int misalignment, int max_size = kMaxSize)
      : window_size_(static_cast<uint32_t>(window.size())),
        origin_(static_cast<uint32_t>(window.begin) + (static_cast<uint32_t>(-misalignment) % kRun)),
        runs_((static_cast<uint32_t>(window.end) - origin_) / kRun),
        size_(static_cast<uint32_t>(
                  Range{256, max_size < kMaxSize ? max_size : kMaxSize}.clamp(window_size_ / 32)) /
              256 * 256),
        stratum_(~0U / (size_ / kRun)) {}

  BACKREEL_HOST_DEVICE int size() const { return static_cast<int>(size_); }

  // One run comes from each of the window's equal strata, at a hashed offset, so that periodic scores do not
  // alias with the sample.
  BACKREEL_HOST_DEVICE uint32_t position(uint32_t i) const {
    const uint32_t run = i / kRun;
    const uint32_t fraction = (run * stratum_) + scale(stratum_, run * run * 0x9e3779b9U);
    return origin_ + (scale(runs_, fraction) * kRun) + (i % kRun);
  }

  // The rank of a sampled score that k scores of the window almost surely reach: how many of the top k the
  // sample should hold, plus four standard deviations, plus a margin for small counts.
  BACKREEL_HOST_DEVICE int safe_rank(int k, float inflation = 1) const {
    const float expected =
        static_cast<float>(k) * static_cast<float>(size_) / static_cast<float>(window_size_);
    return static_cast<int>(expected + (4 * std::sqrt(expected * inflation)) + (2 * inflation)) + 2;
  }

  // How many scores of a shuffled window reach the sampled score of that rank, almost surely at most.
  int64_t max_passing(int k) const {
    const int rank = safe_rank(k);
    return std::llround((rank + (4 * std::sqrt(rank)) + 4) * window_size_ / size_);
  }

  // The variance inflation that correlation within runs causes in that count. It is estimated from one pair
  // in every kPerThread scores: `passing_pairs` have both among the best `rank`. A few do by chance.
  BACKREEL_HOST_DEVICE float inflation(int rank, int passing_pairs) const {
    const float correlation = static_cast<float>(passing_pairs * kPerThread) / static_cast<float>(rank);
    const float by_chance = static_cast<float>(rank) / static_cast<float>(size_);
    return correlation < by_chance + 0.25F ? 1 : kRun * std::fmin(correlation, 1.0F);
  }

 private:
  // `fraction` is in units of 2^-32.
  BACKREEL_HOST_DEVICE static uint32_t scale(uint32_t whole, uint32_t fraction) {
    return static_cast<uint32_t>((uint64_t{whole} * fraction) >> 32U);
  }

  uint32_t window_size_, origin_, runs_, size_, stratum_;
};

}  // namespace backreel::detail::gpu::topk
