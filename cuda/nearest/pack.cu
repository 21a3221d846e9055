// The second step of a filtered search: it writes x and y in the form of packing.h.
#include <cuda_fp16.h>

#include <bit>

#include "core/kernels/visit_dtype.h"
#include "cuda/nearest/launchers.h"
#include "cuda/nearest/rows.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/ptx.cuh"
#include "cuda/primitives/warp.cuh"

namespace backreel::detail::gpu::search {
namespace {

// A squared length is stored as high * kHighWeight + low * kLowWeight, which keeps 22 bits and fits f16.
constexpr float kHighWeight = 0x1p13F;
constexpr float kLowWeight = 4;
constexpr float kLargestHalf = 65504;
static_assert(kLargestHalf * kHighWeight > 1.9F * kHighestBar);

__device__ uint32_t length_columns(float squared_length) {
  const float high = __half2float(__float2half_rn(squared_length / kHighWeight));
  return ptx::round_pair<Half>(high, fmaf(-high, kHighWeight, squared_length) / kLowWeight);
}

// Writes this lane's octets of a row, times `factor`, and returns their squared length.
template <int RowLanes, class T>
__device__ float pack_octets(const Row<T>& source, const Row<float>& centre, float scale, float factor,
                             const PackedRows& packed, int row) {
  constexpr int kAtOnce = 2;
  const __half2 factors = __float2half2_rn(factor);
  float squared_length = 0;
  for (int first = threadIdx.x % RowLanes; first < 2 * packed.slices; first += kAtOnce * RowLanes) {
    Octet<T> values[kAtOnce];
    Octet<float> centres[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      values[j] = source.octet_at((first + (j * RowLanes)) * kOctet);
      centres[j] = centre.octet_at((first + (j * RowLanes)) * kOctet);
    }
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int octet = first + (j * RowLanes);
      if (octet >= 2 * packed.slices) break;
      const auto moved = [&](int f) { return (convert<float>(values[j][f]) - centres[j][f]) * scale; };
      Pack<uint32_t> pairs;
#pragma unroll
      for (int i = 0; i < pairs.kCount; ++i) {
        const __half2 pair = __floats2half2_rn(moved(2 * i), moved((2 * i) + 1));
        const float2 rounded = __half22float2(pair);
        squared_length = fmaf(rounded.y, rounded.y, fmaf(rounded.x, rounded.x, squared_length));
        pairs[i] = std::bit_cast<uint32_t>(__half2_raw(__hmul2(pair, factors)));
      }
      *reinterpret_cast<Pack<uint32_t>*>(packed.octet(row, octet)) = pairs;
    }
  }
  return squared_length;
}

// By a whole block, whose points mostly share a frame and so need only one atomic between them.
__device__ void widen_radius(Frame* frames, int frame, float length) {
  __shared__ int common_frame;
  __shared__ uint32_t longest;
  if (threadIdx.x == 0) {
    common_frame = frame;
    longest = 0;
  }
  __syncthreads();
  // Lengths are ordered as their bits are.
  const auto widen = [&](uint32_t bits) {
    atomicMax(reinterpret_cast<uint32_t*>(&frames[frame].radius), bits);
  };
  const bool is_common = frame == common_frame;
  const uint32_t warp_longest = warp_max(is_common ? __float_as_uint(length) : 0);
  if (lane_index() == 0) atomicMax(&longest, warp_longest);
  if (!is_common && length > 0) widen(__float_as_uint(length));
  __syncthreads();
  if (threadIdx.x == 0 && longest > 0) widen(longest);
}

// The first blocks take the rows of y, and the rest those of x. `RowLanes` lanes take a row's octets in turn.
// A row that the filter will pass by is not written: whatever stands there reaches only its own scores.
template <int RowLanes, class T>
__global__ void __launch_bounds__(kBlockThreads, 4)
    pack_rows(const NearestParams params, const FilterJob job, int point_blocks) {
  ptx::pdl_launch_dependents();
  const bool is_point = blockIdx.x < point_blocks;
  const int row = ((is_point ? blockIdx.x : blockIdx.x - point_blocks) * (kBlockThreads / RowLanes)) +
                  (threadIdx.x / RowLanes);
  const int member = threadIdx.x % RowLanes;
  const bool exists = row < (is_point ? job.point_count : job.query_count);
  const Row<T> source(is_point ? params.y : params.x, row, params.features);
  if (exists) source.prefetch(member, RowLanes);
  ptx::pdl_wait();

  int frame = kNoFrame;
  if (exists && is_point) frame = job.frame_of_point(row);
  if (exists && !is_point && job.queries[row].is_filtered()) {
    frame = Frame::of_batch_at(job.queries[row].first_point);
  }
  const PackedRows packed = is_point ? job.packed_y : job.packed_x;
  float squared_length = 0;
  if (frame != kNoFrame) {
    squared_length = pack_octets<RowLanes>(source, Row<float>(job.centres, frame, job.columns()),
                                           job.frames[frame].scale, is_point ? 1 : -2, packed, row);
  }
  squared_length = warp_reduce<RowLanes>(squared_length, [](float a, float b) { return a + b; });
  const bool fits = squared_length <= kHighestBar;
  const float length = fits ? sqrtf(squared_length) : 0;

  const int last_octet = (2 * packed.slices) - 1;
  if (!fits) {
    for (int octet = member; octet <= last_octet; octet += RowLanes) {
      *reinterpret_cast<Pack<uint32_t>*>(packed.octet(row, octet)) = {};
    }
  }
  if (frame != kNoFrame && member == last_octet % RowLanes) {
    const uint32_t own = fits ? length_columns(squared_length) : ptx::round_pair<Half>(kLargestHalf, 0);
    const uint32_t weights = ptx::round_pair<Half>(kHighWeight, kLowWeight);
    reinterpret_cast<uint2*>(packed.octet(row, last_octet))[1] =
        is_point ? uint2{own, weights} : uint2{weights, own};
    if (!is_point) {
      job.queries[row].length = length;
      if (!fits) job.queries[row].end_point = job.queries[row].first_point;
    }
  }
  if (is_point) widen_radius(job.frames, frame, member == 0 ? length : 0);
}

template <int RowLanes>
void launch_with_lanes(Gpu device, const NearestParams& params, const FilterJob& job) {
  constexpr int kBlockRows = kBlockThreads / RowLanes;
  const auto point_blocks = static_cast<int>(divide_up(job.point_count, kBlockRows));
  const Grid grid{.blocks = point_blocks + divide_up(job.query_count, kBlockRows), .pdl = true};
  visit_among<float, BFloat16, Half>(params.dtype, [&]<class T>() {
    launch_grid(device, grid, pack_rows<RowLanes, T>, params, job, point_blocks);
  });
}

}  // namespace

// With four lanes to a row a warp reads and writes whole cache lines, but short rows would leave most idle.
void launch_pack(Gpu device, const NearestParams& params, const FilterJob& job) {
  if (job.packed_x.slices == 1) return launch_with_lanes<1>(device, params, job);
  launch_with_lanes<4>(device, params, job);
}

}  // namespace backreel::detail::gpu::search
