#include "cuda/topk/threshold.h"

#include <bit>
#include <set>

#include "cuda/topk/sample.h"
#include "ops/topk/topk_params.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::Range;
using detail::rank_key;
using detail::gpu::topk::Sample;
using detail::gpu::topk::Threshold;

CPU_TEST("top-k's threshold: passes exactly the scores whose keys reach it") {
  // Zero, the subnormals' ends, the smallest normal, 1 and its neighbours, the largest, infinity and NaNs.
  constexpr std::array<uint32_t, 16> kMagnitudes{
      0,          1,          2,          0x007fffff, 0x00800000, 0x3f7fffff, 0x3f800000, 0x3f800001,
      0x40490fdb, 0x7f7ffffe, 0x7f7fffff, 0x7f800000, 0x7f800001, 0x7fc00000, 0x7ffffffe, 0x7fffffff};
  std::array<float, 32> scores{};
  for (uint32_t i = 0; i < 32; ++i) scores[i] = std::bit_cast<float>(kMagnitudes[i / 2] | (i << 31U));

  for (const bool largest : {true, false}) {
    for (const float score : scores) {
      for (const int64_t step : {-2, -1, 0, 1, 2, 1 << 20, -(1 << 20)}) {
        const int64_t min_key = Range{0, Threshold::kAboveAllKeys}.clamp(rank_key(score, largest) + step);
        uint32_t expected = 0;
        for (uint32_t i = 0; i < 32; ++i) {
          const int64_t key = rank_key(scores[i], largest);
          expected |= (key >= min_key ? 1U : 0U) << i;
        }
        INFO("min key ", min_key, ", largest ", largest);
        CHECK(Threshold(min_key, largest).passes(scores) == expected);
      }
    }
  }
}

CPU_TEST("top-k's sample: stays in its window and its buffer, and covers the window evenly") {
  for_each_seed(200, [] {
    const int64_t size = any_between(256, int64_t{1} << any_between(9, 31));
    const int64_t begin = any_between(0, 1000);
    const auto misalignment = static_cast<int>(any_between(0, 63));
    const auto capacity = static_cast<int>(any_between(256, 9000));
    const Sample sample({begin, begin + size}, misalignment, capacity);
    CHECK(sample.size() <= capacity);

    const int64_t stratum = size * Sample::kRun / sample.size();
    int misplaced = 0;
    for (int i = 0; i < sample.size(); ++i) {
      const int64_t offset = sample.position(i) - begin;
      const bool is_inside = offset >= 0 && offset < size;
      const bool is_aligned = (offset + misalignment - i) % Sample::kRun == 0;
      const bool is_near =
          std::abs(offset - (size * i / sample.size())) <= stratum + (int64_t{3} * Sample::kRun);
      misplaced += is_inside && is_aligned && is_near ? 0 : 1;
    }
    CHECK(misplaced == 0);
  });
}

CPU_TEST("top-k's sample: falls on many phases of a period") {
  const Sample sample({0, 65536}, 0, 4096);
  for (const uint32_t period : {64, 512, 4096}) {
    std::set<uint32_t> phases;
    for (int i = 0; i < sample.size(); ++i) phases.insert(sample.position(i) % period);
    CHECK(phases.size() >= std::min<size_t>(period, sample.size()) * 2 / 3);
  }
}

CPU_TEST("top-k's sample: its rank is too low in fewer than 1 of 20,000 shuffled rows") {
  for (const int64_t length : {5000, 32768, 131072, 10'000'000}) {
    for (int k = 1; k <= 2048; k += 1 + (k / 8)) {
      const Sample sample({0, length}, 0, 4096);
      // The number of the top k in a sample varies less than a Poisson count of the same mean.
      const double mean = static_cast<double>(k) * sample.size() / static_cast<double>(length);
      double chance_of_fewer = 0;
      for (int count = 0; count < sample.safe_rank(k); ++count) {
        chance_of_fewer += std::exp((count * std::log(mean)) - mean - std::lgamma(count + 1));
      }
      INFO("length ", length, ", k ", k);
      CHECK(1 - chance_of_fewer < 1.0 / 20000);
    }
  }
}

CPU_TEST("top-k's sample: correlated neighbours widen its margin, and chance does not") {
  const Sample sample({0, 65536}, 0, 4096);
  const int rank = sample.safe_rank(1024);
  CHECK(sample.inflation(rank, 0) == 1);
  CHECK(sample.inflation(rank, 3) == 1);
  CHECK(sample.inflation(rank, rank) == Sample::kRun);
  // Two of its runs should then be in the top k, and ten or more are in 1 row of 20,000.
  CHECK(sample.safe_rank(1024, Sample::kRun) > 9 * Sample::kRun);
}

}  // namespace
}  // namespace backreel::testing
