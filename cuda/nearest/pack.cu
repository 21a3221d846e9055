#include <cuda_fp16.h>

#include <bit>

#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/launchers.h"
#include "cuda/nearest/rows.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/multiprocessors.h"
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

// Writes this lane's chunks of a row, times `factor`, and returns their squared length. `scaled(value,
// centre)` gives a coordinate.
template <int RowLanes, class T, class Scaled>
__device__ float pack_chunks(const Row<T>& source, const Row<float>& centre, const Scaled& scaled,
                             float factor, const PackedRows& packed, int row) {
  constexpr int kUnroll = RowLanes == 1 ? 1 : 2;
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
      const auto at = [&](int f) { return scaled(convert<float>(values[j][f]), centres[j][f]); };
      Pack<uint32_t> pairs;
#pragma unroll
      for (int i = 0; i < pairs.kCount; ++i) {
        const __half2 pair = __floats2half2_rn(at(2 * i), at((2 * i) + 1));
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

// What the filter can know of a query that it cannot pack, from its norm.
__device__ float unpacked_kind(MetricId metric, double norm) {
  if (is_nan(norm)) return metric == MetricId::cosine ? QueryState::kUnpacked : QueryState::kAllNan;
  return (metric == MetricId::euclidean ? isinf(norm) : norm == 0) ? QueryState::kTied
                                                                   : QueryState::kUnpacked;
}

// Called by the whole block, for its rows of x.
__device__ void start_search(const FilterParams& filter, int first_query, int queries) {
  if (first_query == 0 && threadIdx.x == 0) *filter.fallback.counts = {};
  const int64_t minima = int64_t{min(queries, filter.query_count - first_query)} * filter.sample.groups;
  for (int64_t i = threadIdx.x; i < minima; i += kBlockThreads) {
    filter.minima_of(first_query)[i] = __float_as_int(kMaxThreshold);
  }
}

// The same, for queries that are packed already, a thread to each.
__device__ void restart_search(const FilterParams& filter, int first_query) {
  ptx::pdl_wait();
  if (const int query = first_query + threadIdx.x; query < filter.query_count) {
    filter.queries[query] = QueryState::at_start(filter.queries[query].batch, filter.queries[query].length);
  }
  start_search(filter, first_query, kBlockThreads);
}

// As many as leave it the registers that it needs.
constexpr int blocks_per_sm(int row_lanes, bool is_euclidean) {
  if (!is_euclidean) return 3;
  return row_lanes == 1 ? 5 : 4;
}

// The rows of unfiltered batches are not written: the garbage there affects only their own scores.
template <int RowLanes, bool IsEuclidean, class T>
__global__ void __launch_bounds__(kBlockThreads, blocks_per_sm(RowLanes, IsEuclidean))
    pack_rows(int point_blocks, const NearestParams params, const FilterParams filter) {
  ptx::pdl_launch_dependents();
  constexpr int kBlockRows = kBlockThreads / RowLanes;
  const PackedPoints& points = filter.points;
  const bool is_point = blockIdx.x < point_blocks;
  if (!is_point && filter.keeps_queries) {
    return restart_search(filter, (blockIdx.x - point_blocks) * kBlockThreads);
  }
  const int first_position = (is_point ? blockIdx.x : blockIdx.x - point_blocks) * kBlockRows;
  const int position = first_position + (threadIdx.x / RowLanes);
  const int rank = threadIdx.x % RowLanes;
  const bool exists = position < (is_point ? points.count : filter.query_count);
  const void* matrix = is_point ? params.y : params.x;
  if (exists && !(is_point && points.is_shuffled)) {
    Row<T>(matrix, position, params.features).prefetch(rank, RowLanes);
  }
  if (params.prepared != nullptr && blockIdx.x == 0) {
    ptx::prefetch_l2(points.stats);
    Row<float>(points.centres, 0, points.columns()).prefetch(threadIdx.x, kBlockThreads);
  }
  ptx::pdl_wait();

  PointRange batch{};
  if (exists && is_point) batch = points.batch_of(position);
  if (exists && !is_point) {
    batch = params.has_batches() ? filter.queries[position].batch : PointRange{0, points.count};
  }
  const bool is_packed = batch.is_filtered();
  const int row = is_point ? points.row_at(position, batch) : position;
  const Row<T> source(matrix, row, params.features, is_packed);
  const PackedRows packed = is_point ? points.rows : filter.packed_x;
  const bool is_product = !IsEuclidean && params.metric == MetricId::inner_product;
  double norm = IsEuclidean || (is_product && is_point) ? 1 : row_norm<RowLanes>(source);

  float squared_length = 0;
  if (is_packed) {
    const bool is_centred = is_point || !is_product;
    const float scale = is_centred ? filter.stats_of(batch).scale : kProductQueryLength;
    const double factor = norm == 0 ? 0 : 1 / norm;
    const auto scaled = [&](float value, float centre) {
      return (IsEuclidean ? value - centre
                          : static_cast<float>(fma(double{value}, factor, -double{centre}))) *
             scale;
    };
    squared_length = pack_chunks<RowLanes>(
        source, Row<float>(points.centres, batch.batch_index(), points.columns(), is_centred), scaled,
        is_point ? 1 : -2, packed, position);
  }
  squared_length = warp_reduce<RowLanes>(squared_length, [](float a, float b) { return a + b; });
  // A zero point is at right angles to every query, as a unit vector along one more axis would be.
  if (!is_product && is_packed && norm == 0) squared_length += kCosineScale * kCosineScale;
  const bool fits = squared_length <= (is_product ? kMaxProductLength * kMaxProductLength : kMaxThreshold);
  const bool is_long = is_product && is_point && !fits && !is_nan(squared_length);
  const float length = fits ? sqrtf(squared_length) : 0;
  if (IsEuclidean && !is_point && __any_sync(kFullMask, !fits)) norm = row_norm<RowLanes>(source);

  const int last_chunk = (2 * packed.slices) - 1;
  if (!fits) {
    for (int chunk = rank; chunk <= last_chunk; chunk += RowLanes) {
      *reinterpret_cast<Pack<uint32_t>*>(packed.chunk(position, chunk)) = {};
    }
  }
  if (is_packed && rank == last_chunk % RowLanes) {
    const float added = !is_product ? squared_length : is_point && fits ? kProductOffset : 0;
    const uint32_t own = fits || is_long ? length_columns(added) : ptx::round_pair<Half>(kMaxHalf, 0);
    const uint32_t weights = ptx::round_pair<Half>(kHighWeight, kLowWeight);
    reinterpret_cast<uint2*>(packed.chunk(position, last_chunk))[1] =
        is_point ? uint2{own, weights} : uint2{weights, own};
    if (is_long) atomicAdd(&points.stats[batch.batch_index()].long_points, 1);
  }
  if (is_point) {
    return update_radius(points.stats, is_packed ? batch.batch_index() : -1, rank == 0 ? length : 0);
  }

  if (exists && rank == 0) {
    filter.queries[row] = QueryState::at_start(
        batch, fits && (IsEuclidean || norm != 0) ? length : unpacked_kind(params.metric, norm));
  }
  start_search(filter, first_position, kBlockRows);
}

template <bool IsEuclidean, class T>
auto kernel_for(int lanes) {
  return lanes == 1   ? pack_rows<1, IsEuclidean, T>
         : lanes == 4 ? pack_rows<4, IsEuclidean, T>
                      : pack_rows<16, IsEuclidean, T>;
}

// With four lanes to a row a warp reads and writes whole cache lines, but short rows would leave most idle.
// A few long rows take more, and so wait for memory less often.
int choose_row_lanes(int rows, int slices, int multiprocessors) {
  if (slices == 1) return 1;
  return slices > 4 && rows <= 48 * multiprocessors ? 16 : 4;
}

}  // namespace

void launch_pack(Gpu device, const NearestParams& params, const FilterParams& filter) {
  const int points = params.prepared != nullptr ? 0 : filter.points.count;
  const int lanes = choose_row_lanes(points + (filter.keeps_queries ? 0 : filter.query_count),
                                     filter.points.rows.slices, planned_multiprocessors(device));
  const int block_rows = kBlockThreads / lanes;
  const auto point_blocks = static_cast<int>(divide_up(points, block_rows));
  const Grid grid{.blocks = point_blocks +
                            divide_up(filter.query_count, filter.keeps_queries ? kBlockThreads : block_rows),
                  .pdl = true};
  visit_among<float, BFloat16, Half>(params.dtype, [&]<class T>() {
    launch_grid(
        device, grid,
        params.metric == MetricId::euclidean ? kernel_for<true, T>(lanes) : kernel_for<false, T>(lanes),
        point_blocks, params, filter);
  });
}

}  // namespace backreel::detail::gpu::nearest
