#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/batches.cuh"
#include "cuda/nearest/launchers.h"
#include "cuda/nearest/neighbour_list.cuh"
#include "cuda/nearest/plan.h"

// The direct kernels for small problems. A subwarp or a warp takes a query, and its lanes stride over the
// points.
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
  // With no queries there are still ids to check.
  const Grid grid{
      divide_up(std::max(params.batch_x.rows << lane_bits_for(params), params.batch_y.rows), kBlockThreads)};
  visit_float(params.dtype, [&]<class T>() { launch_grid(device, grid, nearest_by_lanes<T>, params); });
}

}  // namespace backreel::detail::gpu::nearest
