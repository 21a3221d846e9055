#include <cuda_fp16.h>

#include <bit>

#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/launchers.h"
#include "cuda/nearest/rows.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/ptx.cuh"
#include "cuda/primitives/warp.cuh"

// Step 2 of a filtered search: writes x and y as packing.h describes. The first blocks take the rows of y,
// and the rest those of x. A subwarp of `RowLanes` lanes takes a row, and its lanes stride over the chunks.
namespace backreel::detail::gpu::nearest {
namespace {

// A squared length is stored as high * kHighWeight + low * kLowWeight, which keeps 22 bits and fits f16.
constexpr float kHighWeight = 0x1p13F;
constexpr float kLowWeight = 4;
constexpr float kMaxHalf = 65504;
static_assert(kMaxHalf * kHighWeight > 1.9F * kMaxThreshold);

__device__ uint32_t length_columns(float squared_length) {
  const float high = __half2float(__float2half_rn(squared_length / kHighWeight));
  return ptx::round_pair<Half>(high, fmaf(-high, kHighWeight, squared_length) / kLowWeight);
}

// Writes this lane's chunks of a row, times `factor`, and returns their squared length.
template <int RowLanes, class T>
__device__ float pack_chunks(const Row<T>& source, const Row<float>& centre, float scale, float factor,
                             const PackedRows& packed, int row) {
  constexpr int kUnroll = 2;
  const __half2 factors = __float2half2_rn(factor);
  float squared_length = 0;
  for (int first = threadIdx.x % RowLanes; first < 2 * packed.slices; first += kUnroll * RowLanes) {
    Chunk<T> values[kUnroll];
    Chunk<float> centres[kUnroll];
#pragma unroll
    for (int j = 0; j < kUnroll; ++j) {
      values[j] = source.load_chunk((first + (j * RowLanes)) * kChunkColumns);
      centres[j] = centre.load_chunk((first + (j * RowLanes)) * kChunkColumns);
    }
#pragma unroll
    for (int j = 0; j < kUnroll; ++j) {
      const int chunk = first + (j * RowLanes);
      if (chunk >= 2 * packed.slices) break;
      const auto scaled = [&](int f) { return (convert<float>(values[j][f]) - centres[j][f]) * scale; };
      Pack<uint32_t> pairs;
#pragma unroll
      for (int i = 0; i < pairs.kCount; ++i) {
        const __half2 pair = __floats2half2_rn(scaled(2 * i), scaled((2 * i) + 1));
        const float2 rounded = __half22float2(pair);
        squared_length = fmaf(rounded.y, rounded.y, fmaf(rounded.x, rounded.x, squared_length));
        pairs[i] = std::bit_cast<uint32_t>(__half2_raw(__hmul2(pair, factors)));
      }
      *reinterpret_cast<Pack<uint32_t>*>(packed.chunk(row, chunk)) = pairs;
    }
  }
  return squared_length;
}

// Called by the whole block, whose points mostly share a batch and so need only one global atomic.
__device__ void update_radius(BatchStats* stats, int batch, float length) {
  __shared__ int common_batch;
  __shared__ uint32_t longest;
  if (threadIdx.x == 0) {
    common_batch = batch;
    longest = 0;
  }
  __syncthreads();
  // Lengths are ordered as their bits are.
  const auto update_global = [&](uint32_t bits) {
    atomicMax(reinterpret_cast<uint32_t*>(&stats[batch].radius), bits);
  };
  const bool is_common = batch == common_batch;
  const uint32_t warp_longest = warp_max(is_common ? __float_as_uint(length) : 0);
  if (lane_index() == 0) atomicMax(&longest, warp_longest);
  if (!is_common && length > 0) update_global(__float_as_uint(length));
  __syncthreads();
  if (threadIdx.x == 0 && longest > 0) update_global(longest);
}

// The rows of unfiltered batches are not written: the garbage there affects only their own scores.
template <int RowLanes, class T>
__global__ void __launch_bounds__(kBlockThreads, 4)
    pack_rows(const NearestParams params, const FilterParams filter, int point_blocks) {
  ptx::pdl_launch_dependents();
  const bool is_point = blockIdx.x < point_blocks;
  const int row = ((is_point ? blockIdx.x : blockIdx.x - point_blocks) * (kBlockThreads / RowLanes)) +
                  (threadIdx.x / RowLanes);
  const int rank = threadIdx.x % RowLanes;
  const bool exists = row < (is_point ? filter.point_count : filter.query_count);
  const Row<T> source(is_point ? params.y : params.x, row, params.features);
  if (exists) source.prefetch(rank, RowLanes);
  ptx::pdl_wait();

  int batch = kUnfiltered;
  if (exists && is_point) batch = filter.batch_of_point(row);
  if (exists && !is_point && filter.queries[row].is_filtered()) {
    batch = BatchStats::index(filter.queries[row].first_point);
  }
  const PackedRows packed = is_point ? filter.packed_y : filter.packed_x;
  float squared_length = 0;
  if (batch != kUnfiltered) {
    squared_length = pack_chunks<RowLanes>(source, Row<float>(filter.centres, batch, filter.columns()),
                                           filter.stats[batch].scale, is_point ? 1 : -2, packed, row);
  }
  squared_length = warp_reduce<RowLanes>(squared_length, [](float a, float b) { return a + b; });
  const bool fits = squared_length <= kMaxThreshold;
  const float length = fits ? sqrtf(squared_length) : 0;

  const int last_chunk = (2 * packed.slices) - 1;
  if (!fits) {
    for (int chunk = rank; chunk <= last_chunk; chunk += RowLanes) {
      *reinterpret_cast<Pack<uint32_t>*>(packed.chunk(row, chunk)) = {};
    }
  }
  if (batch != kUnfiltered && rank == last_chunk % RowLanes) {
    const uint32_t own = fits ? length_columns(squared_length) : ptx::round_pair<Half>(kMaxHalf, 0);
    const uint32_t weights = ptx::round_pair<Half>(kHighWeight, kLowWeight);
    reinterpret_cast<uint2*>(packed.chunk(row, last_chunk))[1] =
        is_point ? uint2{own, weights} : uint2{weights, own};
    if (!is_point) {
      filter.queries[row].length = length;
      if (!fits) filter.queries[row].end_point = filter.queries[row].first_point;
    }
  }
  if (is_point) update_radius(filter.stats, batch, rank == 0 ? length : 0);
}

}  // namespace

// With four lanes to a row a warp reads and writes whole cache lines, but short rows would leave most idle.
void launch_pack(Gpu device, const NearestParams& params, const FilterParams& filter) {
  const int lanes = filter.packed_x.slices == 1 ? 1 : 4;
  const int block_rows = kBlockThreads / lanes;
  const auto point_blocks = static_cast<int>(divide_up(filter.point_count, block_rows));
  const Grid grid{.blocks = point_blocks + divide_up(filter.query_count, block_rows), .pdl = true};
  visit_among<float, BFloat16, Half>(params.dtype, [&]<class T>() {
    launch_grid(device, grid, lanes == 1 ? pack_rows<1, T> : pack_rows<4, T>, params, filter, point_blocks);
  });
}

}  // namespace backreel::detail::gpu::nearest
