#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/distances.cuh"
#include "cuda/primitives/launch.cuh"
#include "ops/nearest/kmeans_seed_params.h"

// Two launches for each centre: one block draws it, and then all rows are weighed against it.
namespace backreel::detail {
namespace {

using namespace gpu;
using gpu::nearest::Row;

constexpr int kFanOut = WeightTree::kFanOut;
constexpr int kTileRows = WeightTree::kTileRows;

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 1)
    draw_centre(const __grid_constant__ SeedParams params, int64_t centre) {
  __shared__ int64_t row;
  pdl_sync();
  const WeightTree& tree = params.weights;
  for (int level = WeightTree::kTileLevels; level < tree.levels; ++level) {
    for (int64_t node = threadIdx.x; node < tree.size(level - 1) / kFanOut; node += kBlockThreads) {
      tree.fill(level, node);
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) row = tree.draw(params.fractions[centre]);
  __syncthreads();
  for (int64_t i = threadIdx.x; i < params.features; i += kBlockThreads) {
    static_cast<T*>(params.centres)[(centre * params.features) + i] =
        static_cast<const T*>(params.x)[(row * params.features) + i];
  }
}

// A thread takes a row. Every other pass goes in reverse, and so starts with what the last one left in L2.
template <class T>
__global__ void __launch_bounds__(kTileRows, 3)
    weigh_rows(const __grid_constant__ SeedParams params, int64_t centre) {
  __shared__ double weights[kTileRows];
  __shared__ double parents[kFanOut];
  pdl_sync();
  const WeightTree& tree = params.weights;
  const int64_t tile = centre % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const int64_t row = (tile * kTileRows) + threadIdx.x;
  double weight = 0;
  if (row < tree.rows) {
    const Row<T> x(params.x, row, params.features);
    const Row<T> y(params.centres, centre, params.features);
    weight = params.weight_before(centre, row);
    weight = std::min(weight, gpu::nearest::exact_distance(MetricId::euclidean, x, y));
  }
  *tree.at(0, row) = weights[threadIdx.x] = weight;
  __syncthreads();
  if (threadIdx.x < kFanOut) {
    *tree.at(1, (tile * kFanOut) + threadIdx.x) = parents[threadIdx.x] =
        WeightTree::sum_of_children(&weights[threadIdx.x * kFanOut]);
  }
  __syncthreads();
  if (threadIdx.x == 0) *tree.at(2, tile) = WeightTree::sum_of_children(parents);
}

}  // namespace

void SeedParams::run(Gpu device) const {
  const Grid tiles{.blocks = weights.tiles(), .threads = kTileRows, .pdl = true};
  visit_float(dtype, [&]<class T>() {
    for (int64_t centre = 0; centre < clusters; ++centre) {
      launch_grid(device, {.blocks = 1, .pdl = true}, draw_centre<T>, *this, centre);
      if (centre + 1 < clusters) launch_grid(device, tiles, weigh_rows<T>, *this, centre);
    }
  });
}

}  // namespace backreel::detail
