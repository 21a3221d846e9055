#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/warp.cuh"
#include "ops/nearest/kmeans_step_params.h"

// A counting sort in one pass, for any number of clusters. A block takes a segment of the rows and a band of
// the clusters, and skips rows of other bands. Each warp has consecutive rows and its own counters, which
// makes the sort stable. Few rows are one segment, and need only the last of the three kernels.
namespace backreel::detail {
namespace {

using namespace gpu;

constexpr int kKeyBits = 9;
// And the clusters in a band. A key is a cluster's index in its band.
constexpr int kThreads = 1 << kKeyBits;
constexpr int kWarps = kThreads / kWarpThreads;

struct Sort {
  MembersParams params;
  int segments;
  int64_t warp_rows;
  int64_t* table;   // [clusters, segments]: counts, and then those of all earlier segments.
  int64_t* totals;  // [clusters]

  __device__ int segment() const { return static_cast<int>(blockIdx.x % segments); }
  __device__ int64_t first_cluster() const { return int64_t{blockIdx.x / segments} * kThreads; }

  // The whole warp calls visit(row, key) for 32 rows at a time, in order. The key is -1 in an earlier band,
  // and kThreads in a later one or past the last row.
  template <class Visit>
  __device__ void for_own_rows(const Visit& visit) const {
    constexpr int kUnroll = 8;
    const int64_t begin = ((int64_t{segment()} * kWarps) + warp_index()) * warp_rows;
    const int64_t end = std::min(begin + warp_rows, params.points);
    const Range band{first_cluster() - 1, first_cluster() + kThreads};
    for (int64_t first = begin; first < end; first += kUnroll * kWarpThreads) {
      int64_t clusters[kUnroll];
#pragma unroll
      for (int n = 0; n < kUnroll; ++n) {
        const int64_t row = first + (n * kWarpThreads) + lane_index();
        clusters[n] = row < end ? params.assignments[row] : band.end;
      }
#pragma unroll
      for (int n = 0; n < kUnroll; ++n) {
        visit(first + (n * kWarpThreads) + lane_index(),
              static_cast<int>(band.clamp(clusters[n]) - first_cluster()));
      }
    }
  }
};

struct Counts {
  int by_warp[kWarps][kThreads];

  struct Found {
    int own;      // The segment's rows whose key is this thread's index.
    int earlier;  // This thread's rows that are in earlier bands.
  };

  // Leaves, for each warp and key, the count in all earlier warps. Thread i writes key i's.
  __device__ Found count(const Sort& sort) {
    for (int warp = 0; warp < kWarps; ++warp) by_warp[warp][threadIdx.x] = 0;
    __syncthreads();
    pdl_sync();
    Found found{0, 0};
    sort.for_own_rows([&](int64_t /*row*/, int key) {
      if (key < 0) ++found.earlier;
      if (key >= 0 && key < kThreads) atomicAdd(&by_warp[warp_index()][key], 1);
    });
    __syncthreads();
    for (int warp = 0; warp < kWarps; ++warp) {
      const int in_warp = by_warp[warp][threadIdx.x];
      by_warp[warp][threadIdx.x] = found.own;
      found.own += in_warp;
    }
    return found;
  }
};

__global__ void __launch_bounds__(kThreads) count_segments(const __grid_constant__ Sort sort) {
  __shared__ Counts counts;
  const int own = counts.count(sort).own;
  const int64_t cluster = sort.first_cluster() + threadIdx.x;
  if (cluster < sort.params.clusters) sort.table[(cluster * sort.segments) + sort.segment()] = own;
}

// A warp takes a cluster.
__global__ void __launch_bounds__(kBlockThreads) scan_segments(const __grid_constant__ Sort sort) {
  pdl_sync();
  const int64_t cluster = thread_index() / kWarpThreads;
  if (cluster >= sort.params.clusters) return;
  int64_t* counts = sort.table + (cluster * sort.segments);
  int64_t total = 0;
  for (int first = 0; first < sort.segments; first += kWarpThreads) {
    const int segment = first + lane_index();
    const int64_t own = segment < sort.segments ? counts[segment] : 0;
    const int64_t inclusive = inclusive_sum(own);
    if (segment < sort.segments) counts[segment] = total + inclusive - own;
    total += warp_shuffle(inclusive, kWarpThreads - 1);
  }
  if (lane_index() == 0) sort.totals[cluster] = total;
}

// The sum of `size` over the threads before this one, and of `earlier` over all the block's.
__device__ int64_t start_of_cluster(int64_t size, int64_t earlier) {
  __shared__ int64_t sizes[kWarps];
  __shared__ int64_t earliers[kWarps];
  const int64_t inclusive = inclusive_sum(size);
  const int64_t warp_earlier = inclusive_sum(earlier);
  if (lane_index() == kWarpThreads - 1) {
    sizes[warp_index()] = inclusive;
    earliers[warp_index()] = warp_earlier;
  }
  __syncthreads();
  int64_t start = inclusive - size;
  for (int warp = 0; warp < kWarps; ++warp) start += earliers[warp] + (warp < warp_index() ? sizes[warp] : 0);
  return start;
}

// Those of `lanes` that have this lane's key. Unlike match.any, it is no slower when all keys differ.
__device__ uint32_t lanes_with_key(uint32_t lanes, int key) {
#pragma unroll
  for (int bit = 0; bit < kKeyBits; ++bit) {
    const uint32_t with_bit = __ballot_sync(kFullMask, has_bit(key, bit));
    lanes &= has_bit(key, bit) ? with_bit : ~with_bit;
  }
  return lanes;
}

__global__ void __launch_bounds__(kThreads, 2) place_rows(const __grid_constant__ Sort sort) {
  __shared__ Counts counts;
  __shared__ int64_t first_positions[kThreads];  // By key, for this segment.
  const MembersParams& params = sort.params;
  const Counts::Found found = counts.count(sort);

  const int64_t cluster = sort.first_cluster() + threadIdx.x;
  int64_t size = found.own;
  int64_t in_earlier_bands = found.earlier;
  int64_t in_earlier_segments = 0;
  if (sort.segments > 1) {
    in_earlier_bands = 0;
    for (int64_t other = threadIdx.x; other < sort.first_cluster(); other += kThreads) {
      in_earlier_bands += sort.totals[other];
    }
    if (cluster < params.clusters) {
      size = sort.totals[cluster];
      in_earlier_segments = sort.table[(cluster * sort.segments) + sort.segment()];
    }
  }
  const int64_t start = start_of_cluster(size, in_earlier_bands);
  first_positions[threadIdx.x] = start + in_earlier_segments;
  if (sort.segment() == 0 && cluster < params.clusters) params.starts[cluster] = start;
  if (thread_index() == 0) params.starts[params.clusters] = params.points;
  __syncthreads();

  int* placed = counts.by_warp[warp_index()];
  sort.for_own_rows([&](int64_t row, int key) {
    const bool is_in_band = key >= 0 && key < kThreads;
    const uint32_t in_band = __ballot_sync(kFullMask, is_in_band);
    if (in_band == 0) return;
    const uint32_t peers = lanes_with_key(in_band, key);
    const int rank = __popc(peers & bits_below(lane_index()));
    const int before = is_in_band ? placed[key] : 0;
    __syncwarp();
    if (is_in_band) params.rows[first_positions[key] + before + rank] = row;
    if (is_in_band && rank == 0) placed[key] = before + __popc(peers);
    __syncwarp();
  });
}

// One wave of blocks, where there are rows enough to pay for two more launches. A segment's rows fit an int.
int64_t choose_segments(int64_t points, int64_t bands, const GpuTraits& gpu) {
  constexpr int64_t kMinSegmentRows = 2048;
  if (points <= 16 * kMinSegmentRows) return 1;
  return std::max(std::min(2 * gpu.multiprocessors / bands, points / kMinSegmentRows),
                  divide_up(points, 1 << 30));
}

}  // namespace

void MembersParams::run(Gpu device) const {
  const int64_t bands = divide_up(clusters, kThreads);
  const int64_t segments = choose_segments(points, bands, traits_of(device));
  const Scratch<int64_t> table(device, segments > 1 ? clusters * segments : 0);
  const Scratch<int64_t> totals(device, segments > 1 ? clusters : 0);
  const Sort sort{.params = *this,
                  .segments = static_cast<int>(segments),
                  .warp_rows = round_up(divide_up(points, segments * kWarps), kWarpThreads),
                  .table = table.data(),
                  .totals = totals.data()};
  const Grid grid{.blocks = bands * segments, .threads = kThreads, .pdl = true};
  if (segments > 1) {
    launch_grid(device, grid, count_segments, sort);
    launch_grid(device, {.blocks = divide_up(clusters * kWarpThreads, kBlockThreads), .pdl = true},
                scan_segments, sort);
  }
  launch_grid(device, grid, place_rows, sort);
}

}  // namespace backreel::detail
