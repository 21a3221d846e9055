#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/batches.cuh"
#include "cuda/nearest/launchers.h"
#include "cuda/nearest/neighbour_list.cuh"
#include "cuda/nearest/plan.h"
#include "cuda/primitives/multiprocessors.h"

// The direct kernels for small problems and for few points. A subwarp or a warp takes a query, and its lanes
// stride over the points. Where the queries alone fill the GPU, a thread takes each.
namespace backreel::detail::gpu::nearest {
namespace {

__host__ __device__ int lane_bits_for(const NearestParams& params) {
  int bits = 0;
  while (bits < 5 && params.batch_y.rows > 1 << bits) ++bits;
  return bits;
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 2) nearest_by_lanes(const NearestParams params) {
  const int lane_bits = lane_bits_for(params);
  const int lanes = 1 << lane_bits;
  const int rank = lane_index() & (lanes - 1);
  const int64_t query = thread_index() >> lane_bits;
  const bool exists = query < params.batch_x.rows;
  const Row<T> x(params.x, query, params.features);
  if (exists) x.prefetch(rank, lanes);
  check_ids(params.batch_x);
  check_ids(params.batch_y);

  const Range candidates = exists ? find_candidates(params, query) : Range{0, 0};
  Neighbour closest;
  for (int64_t point = candidates.begin + rank; point < candidates.end; point += lanes) {
    closest.offer(exact_distance(MetricId::euclidean, x, Row<T>(params.y, point, params.features)), point);
  }
  closest = warp_closest(closest, lanes);
  if (exists && rank == 0) params.answer(query, 0, closest);
}

// Some features of all the points, and then zeros, which change no distance. A conversion to f64 costs more
// than the rest of a term, so each is done once.
struct FewPoints {
  static constexpr int kFeatures = 64;
  static constexpr int kUnroll = 4;

  Pack<double, 2> pairs[kFewPoints][kFeatures / 2];

  template <class T>
  __device__ void load(const NearestParams& params, int64_t first_feature) {
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kFewPoints * kFeatures; first += kBlockThreads) {
      const int point = (first + threadIdx.x) / kFeatures;
      const int column = threadIdx.x % kFeatures;
      const T* y = static_cast<const T*>(params.y) + (point * params.features) + first_feature + column;
      const bool exists = point < params.batch_y.rows && first_feature + column < params.features;
      pairs[point][column / 2][column % 2] = exists ? convert<double>(*y) : 0;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void add_pair(int pair, double first, double second, int points,
                                           double (&sums)[kFewPoints]) const {
#pragma unroll
    for (int point = 0; point < kFewPoints; ++point) {
      if (point % kUnroll == 0 && point >= points) break;
      const Pack<double, 2> y = pairs[point][pair];
      sums[point] += squared_difference(first, y[0]);
      sums[point] += squared_difference(second, y[1]);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 3) nearest_by_thread(const NearestParams params) {
  __shared__ FewPoints few;
  pdl_sync();
  const int64_t query = thread_index();
  const auto points = static_cast<int>(params.batch_y.rows);
  const Row<T> x(params.x, query, params.features, query < params.batch_x.rows);
  double sums[kFewPoints] = {};
  for (int64_t feature = 0; feature < params.features; feature += kChunkColumns) {
    const auto column = static_cast<int>(feature % FewPoints::kFeatures);
    Chunk<T> own = x.load_chunk(feature);
    if (column == 0) few.load<T>(params, feature);
#pragma unroll
    for (int i = 0; i < kChunkColumns; i += 2) {
      if (feature + i >= params.features) break;
      few.add_pair((column + i) / 2, convert<double>(own[i]), convert<double>(own[i + 1]), points, sums);
    }
  }
  Neighbour closest;
#pragma unroll
  for (int point = 0; point < kFewPoints; ++point) {
    if (point < points) closest.offer(sums[point], point);
  }
  if (query < params.batch_x.rows) params.answer(query, 0, closest);
}

template <class T>
__global__ void __launch_bounds__(WarpLists::kThreads, WarpLists::kBlocksPerSm)
    neighbours_by_warp(const NearestParams params, const WarpLists::Memory lists) {
  ptx::pdl_wait();
  check_ids(params.batch_x);
  check_ids(params.batch_y);
  for (int64_t query = WarpLists::first_query(); query < params.batch_x.rows; query += WarpLists::step()) {
    NeighbourList& list = lists.start(params, lists.capacity);
    const Range rows = find_candidates(params, query);
    offer_rows<T>(params, query, rows.size(), [&](int64_t i) { return rows.begin + i; }, list);
    list.answer(params, query);
  }
}

}  // namespace

void launch_plain_nearest(Gpu device, const NearestParams& params) {
  if (!is_plain_nearest(params)) {
    const WarpLists lists(device, params.batch_x.rows, list_limit(kept_neighbours(params)) + kWarpThreads);
    return visit_float(params.dtype, [&]<class T>() {
      launch_grid(device, lists.grid(), neighbours_by_warp<T>, params, lists.memory());
    });
  }
  if (takes_thread_per_query(params, planned_multiprocessors(device))) {
    const Grid grid{.blocks = divide_up(params.batch_x.rows, kBlockThreads), .pdl = true};
    return visit_float(params.dtype,
                       [&]<class T>() { launch_grid(device, grid, nearest_by_thread<T>, params); });
  }
  // With no queries there are still ids to check.
  const Grid grid{
      divide_up(std::max(params.batch_x.rows << lane_bits_for(params), params.batch_y.rows), kBlockThreads)};
  visit_float(params.dtype, [&]<class T>() { launch_grid(device, grid, nearest_by_lanes<T>, params); });
}

}  // namespace backreel::detail::gpu::nearest
