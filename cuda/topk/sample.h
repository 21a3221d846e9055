#pragma once

#include <cmath>
#include <cstdint>

#include "ops/common/range.h"

namespace backreel::detail::gpu::selection {

// The scores of a window from which a bar is guessed. Speed depends on them, and the answer does not.
class Sample {
 public:
  // Adjacent scores that are drawn together: in f32, what one access to memory brings anyway.
  static constexpr uint32_t kRun = 16;

  // Adjacent scores that one thread draws.
  static constexpr int kGroup = 4;

  // For a window that starts `skew` scores past a cache line. It and the capacity are 256 or more.
  BACKREEL_HOST_DEVICE Sample(Range window, int skew, int capacity)
      : window_size_(static_cast<uint32_t>(window.size())),
        origin_(static_cast<uint32_t>(window.begin) + (static_cast<uint32_t>(-skew) % kRun)),
        runs_((static_cast<uint32_t>(window.end) - origin_) / kRun),
        size_(static_cast<uint32_t>(Range{256, capacity < 4096 ? capacity : 4096}.clamp(window_size_ / 32)) /
              256 * 256),
        stratum_(~0U / (size_ / kRun)) {}

  BACKREEL_HOST_DEVICE int size() const { return static_cast<int>(size_); }

  // The window is cut into equal strata, and one run is drawn from each. Its place there is hashed, so that
  // no period of the scores keeps in step with the sample.
  BACKREEL_HOST_DEVICE uint32_t position(uint32_t i) const {
    const uint32_t run = i / kRun;
    const uint32_t fraction = (run * stratum_) + share_of(stratum_, run * run * 0x9e3779b9U);
    return origin_ + (share_of(runs_, fraction) * kRun) + (i % kRun);
  }

  // The rank of a sampled score that k scores of the window all but surely reach: four deviations past the
  // number of winners that the sample should hold, and a little more for when that is small. Winners that
  // come `clump` at a time make that number vary more.
  BACKREEL_HOST_DEVICE int safe_rank(int k, float clump = 1) const {
    const float expected =
        static_cast<float>(k) * static_cast<float>(size_) / static_cast<float>(window_size_);
    return static_cast<int>(expected + (4 * std::sqrt(expected * clump)) + (2 * clump)) + 2;
  }

  // How many of the best `rank` scores come together in a run, going by pairs of near neighbours, one pair in
  // every kGroup scores. `both_best` is how many pairs have both among them. A few do so by chance.
  BACKREEL_HOST_DEVICE float clump(int rank, int both_best) const {
    const float alike = static_cast<float>(both_best * kGroup) / static_cast<float>(rank);
    const float by_chance = static_cast<float>(rank) / static_cast<float>(size_);
    return alike < by_chance + 0.25F ? 1 : kRun * std::fmin(alike, 1.0F);
  }

 private:
  // The fraction counts in 2^-32.
  BACKREEL_HOST_DEVICE static uint32_t share_of(uint32_t whole, uint32_t fraction) {
    return static_cast<uint32_t>((uint64_t{whole} * fraction) >> 32U);
  }

  uint32_t window_size_, origin_, runs_, size_, stratum_;
};

}  // namespace backreel::detail::gpu::selection
