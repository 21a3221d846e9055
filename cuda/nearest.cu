#include "kernel_choice.h"
#include "launch.cuh"
#include "nearest_kernel.h"
#include "visit_dtype.h"
#include "warp.cuh"

namespace backreel::detail {
namespace {

using namespace gpu;

// Its own launch, so that unsorted ids are named as the cause before a search trips over them.
struct CheckIds {
  BatchIds x, y;

  __device__ void operator()(int64_t row) const {
    if (row < x.rows) x.check(row);
    if (row < y.rows) y.check(row);
  }
};

// The intrinsics are never fused, whatever the compiler's flags.
__device__ double add_squared_difference(double sum, double a, double b) {
  const double difference = __dsub_rn(a, b);
  return __dadd_rn(sum, __dmul_rn(difference, difference));
}

// The best among each `Lanes` adjacent lanes.
template <int Lanes>
__device__ Closest closest_among(Closest closest) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    closest.offer(__shfl_xor_sync(kWholeWarp, closest.distance, distance),
                  __shfl_xor_sync(kWholeWarp, closest.row, distance));
  }
  return closest;
}

// The plain kernel: a warp takes a query, and each lane every 32nd candidate.
template <class T>
__global__ void __launch_bounds__(kBlockThreads) nearest_by_warp(const NearestKernel kernel) {
  const int64_t query = thread_index() / kWarpThreads;
  if (query >= kernel.batch_x.rows) return;
  const T* x = static_cast<const T*>(kernel.x) + (query * kernel.features);
  const Range candidates = kernel.candidates(query);
  Closest closest;
  for (int64_t point = candidates.begin + lane_index(); point < candidates.end; point += kWarpThreads) {
    const T* y = static_cast<const T*>(kernel.y) + (point * kernel.features);
    double distance = 0;
    for (int64_t f = 0; f < kernel.features; ++f) {
      distance = add_squared_difference(distance, convert<double>(x[f]), convert<double>(y[f]));
    }
    closest.offer(distance, point);
  }
  closest = closest_among<kWarpThreads>(closest);
  if (lane_index() == 0) kernel.out[query] = closest.row;
}

// The tiled kernel. A block takes kTile queries past kTile points at a time, and a thread holds the sums of
// kShare x kShare pairs, so that each value read from shared memory serves kShare of them.
constexpr int kTile = 64;
constexpr int kShare = 4;
constexpr int kSide = kTile / kShare;
constexpr int kDepth = 8;
static_assert(kSide * kSide == kBlockThreads);

// kDepth features of kTile rows, widened. The padding spreads a row's features over the banks.
struct Panel {
  double by_feature[kDepth][kTile + 2];

  // Zeros stand in for what is out of range, and leave a sum as it is.
  template <class T>
  __device__ void load(const void* data, Range rows, int64_t first_feature, int64_t features) {
#pragma unroll
    for (int done = 0; done < kDepth * kTile; done += kBlockThreads) {
      const int i = done + threadIdx.x;
      const int64_t row = rows.begin + (i / kDepth);
      const int64_t feature = first_feature + (i % kDepth);
      const bool exists = row < rows.end && feature < features;
      by_feature[i % kDepth][i / kDepth] =
          exists ? convert<double>(static_cast<const T*>(data)[(row * features) + feature]) : 0;
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 2) nearest_by_tile(const NearestKernel kernel) {
  __shared__ Panel x, y;
  __shared__ Range candidates[kTile];
  const int64_t first_query = int64_t{blockIdx.x} * kTile;
  const Range queries{first_query, std::min(first_query + kTile, kernel.batch_x.rows)};
  if (threadIdx.x < kTile) {
    const int64_t query = queries.begin + threadIdx.x;
    candidates[threadIdx.x] = query < queries.end ? kernel.candidates(query) : Range{0, 0};
  }
  __syncthreads();

  // Ids are sorted, so these cover the candidates of every query between.
  const Range points{candidates[0].begin, candidates[queries.size() - 1].end};
  const int own_query = threadIdx.x / kSide;
  const int own_point = threadIdx.x % kSide;
  Closest closest[kShare];
  for (int64_t first_point = points.begin; first_point < points.end; first_point += kTile) {
    double sums[kShare][kShare] = {};
    for (int64_t done = 0; done < kernel.features; done += kDepth) {
      __syncthreads();
      x.load<T>(kernel.x, queries, done, kernel.features);
      y.load<T>(kernel.y, {first_point, points.end}, done, kernel.features);
      __syncthreads();
#pragma unroll
      for (int f = 0; f < kDepth; ++f) {
#pragma unroll
        for (int pair = 0; pair < kShare * kShare; ++pair) {
          const int q = pair / kShare;
          const int p = pair % kShare;
          sums[q][p] = add_squared_difference(sums[q][p], x.by_feature[f][own_query + (q * kSide)],
                                              y.by_feature[f][own_point + (p * kSide)]);
        }
      }
    }
#pragma unroll
    for (int q = 0; q < kShare; ++q) {
      const Range allowed = candidates[own_query + (q * kSide)];
#pragma unroll
      for (int p = 0; p < kShare; ++p) {
        const int64_t point = first_point + own_point + (p * kSide);
        if (point >= allowed.begin && point < allowed.end) closest[q].offer(sums[q][p], point);
      }
    }
  }
#pragma unroll
  for (int q = 0; q < kShare; ++q) {
    const int64_t query = queries.begin + own_query + (q * kSide);
    const int64_t row = closest_among<kSide>(closest[q]).row;
    if (own_point == 0 && query < queries.end) kernel.out[query] = row;
  }
}

}  // namespace

void NearestKernel::run(Gpu device) const {
  if (batch_x.ids.data != nullptr || batch_y.ids.data != nullptr) {
    launch_for_each(device, std::max(batch_x.rows, batch_y.rows), CheckIds{batch_x, batch_y});
  }
  // Tiles pay once there are enough to occupy a fair part of the GPU, and points to fill them.
  const int64_t tiles = divide_up(batch_x.rows, kTile);
  const bool tiled = takes_tuned_kernel(tiles >= 32 && batch_y.rows >= kTile);
  visit_float(dtype, [&]<class T>() {
    if (tiled) return launch_grid(device, {tiles}, nearest_by_tile<T>, *this);
    launch_grid(device, thread_for_each(batch_x.rows * kWarpThreads), nearest_by_warp<T>, *this);
  });
}

}  // namespace backreel::detail
