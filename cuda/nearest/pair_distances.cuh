#pragma once

#include "closest.cuh"

namespace backreel::detail::gpu {

// A warp's means to work out the exact distances of a few pairs of scattered rows. One lane must add all of
// a pair's terms, because their order matters, but all lanes can read the rows and square the differences.
// They do so in runs of 32 features, and the fewer the pairs, the more of each pair's runs at once.
class PairDistances {
 public:
  static constexpr int kMostPairs = 16;

  // Each of the first `pairs` lanes gives a pair, and gets its distance.
  template <class T>
  __device__ double measure(const NearestKernel& kernel, int pairs, int query, int point) {
    const int features = static_cast<int>(kernel.features);
    const int runs_per_pair = kRuns / pairs;
    const int step = runs_per_pair * kWarpThreads;
    // Lane i describes run i. Those that are left over repeat the last pair's.
    const int pair = min(lane_index() / runs_per_pair, pairs - 1);
    const Run own{from_lane(query, pair), from_lane(point, pair),
                  lane_index() % runs_per_pair * kWarpThreads};
    if (lane_index() < kRuns) runs_[lane_index()] = own;
    __syncwarp();

    double sum = 0;
    for (int done = 0; done < features; done += step) {
      T x[kRuns];
      T y[kRuns];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const Run source = runs_[run];
        const int feature = min(done + source.start + lane_index(), features - 1);
        x[run] = static_cast<const T*>(kernel.x)[(int64_t{source.query} * features) + feature];
        y[run] = static_cast<const T*>(kernel.y)[(int64_t{source.point} * features) + feature];
      }
      __syncwarp();
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        terms_[run][lane_index()] = squared_difference(convert<double>(x[run]), convert<double>(y[run]));
      }
      __syncwarp();
      if (lane_index() < pairs) sum = add_runs(sum, lane_index() * runs_per_pair, min(step, features - done));
    }
    return sum;
  }

 private:
  static constexpr int kRuns = kMostPairs;
  struct alignas(16) Run {
    int query, point, start;
  };

  __device__ double add_runs(double sum, int run, int count) const {
#pragma unroll 1
    for (; count >= kWarpThreads; count -= kWarpThreads, ++run) {
#pragma unroll
      for (int i = 0; i < kWarpThreads; ++i) sum += terms_[run][i];
    }
#pragma unroll 4
    for (int i = 0; i < count; ++i) sum += terms_[run][i];
    return sum;
  }

  Run runs_[kRuns];
  double terms_[kRuns][kWarpThreads + 1];  // The padding spreads the runs over the banks.
};

}  // namespace backreel::detail::gpu
