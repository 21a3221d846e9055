// The direct kernel for small problems: some lanes take a query, and deal its points among them.
#include <bit>

#include "batches.cuh"
#include "closest.cuh"
#include "distances.cuh"
#include "launchers.h"
#include "visit_dtype.h"

namespace backreel::detail::gpu::search {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    nearest_by_lanes(const NearestKernel kernel, int lane_bits) {
  const int lanes = 1 << lane_bits;
  const int member = lane_index() & (lanes - 1);
  const int64_t query = thread_index() >> lane_bits;
  const bool exists = query < kernel.batch_x.rows;
  const Row<T> x(kernel.x, query, kernel.features);
  if (exists) x.prefetch(member, lanes);
  check_ids(kernel.batch_x);
  check_ids(kernel.batch_y);

  const Range candidates = exists ? find_candidates(kernel, query) : Range{0, 0};
  Closest closest;
  for (int64_t point = candidates.begin + member; point < candidates.end; point += lanes) {
    const Row<T> y(kernel.y, point, kernel.features);
    closest.offer(exact_distance(x, y, kernel.features), point);
  }
  closest = closest_among(closest, lanes);
  if (exists && member == 0) kernel.answer(query, closest);
}

}  // namespace

void launch_plain_nearest(Gpu device, const NearestKernel& kernel) {
  const auto points = static_cast<unsigned>(std::clamp<int64_t>(kernel.batch_y.rows, 1, kWarpThreads));
  const int lane_bits = std::bit_width(points - 1);
  // With no queries there are still ids to check.
  const Grid grid = thread_for_each(std::max(kernel.batch_x.rows << lane_bits, kernel.batch_y.rows));
  visit_float(kernel.dtype,
              [&]<class T>() { launch_grid(device, grid, nearest_by_lanes<T>, kernel, lane_bits); });
}

}  // namespace backreel::detail::gpu::search
