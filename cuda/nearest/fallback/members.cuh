#pragma once

#include "cuda/nearest/fallback/share.cuh"
#include "cuda/primitives/pack.cuh"

// Finds the members of each tile of sorted queries: the points that any of them may choose. Tensor cores
// score the packed rows again, but only for the leaders. A group's first query leads those near it, with a
// threshold that takes in their neighbours too. Any other query leads itself.
namespace backreel::detail::gpu::nearest {

// Which bitmap a sorted query uses. Where memory is short, adjacent tiles share one. A bitmap is indexed by
// position, but only as long as the largest batch: they overlap where the sorted queries' batches do not.
class MemberBitmaps {
 public:
  __device__ explicit MemberBitmaps(const Fallback& fallback)
      : words_(fallback.members), stride_(Fallback::words_for(fallback.counts->max_batch)) {
    const int64_t tiles = divide_up(fallback.counts->hard, TileLists::kQueries);
    queries_ = static_cast<int>(divide_up(tiles, fallback.member_words / stride_)) * TileLists::kQueries;
  }

  __device__ int index_of(int rank) const { return rank / queries_; }
  __device__ uint32_t* words(int index) const { return words_ + (int64_t{index} * stride_); }

 private:
  uint32_t* words_;
  int stride_;
  int queries_;
};

__device__ inline void clear_members(const FilterParams& filter, Share share) {
  const MemberBitmaps bitmaps(filter.fallback);
  const uint32_t* end = bitmaps.words(bitmaps.index_of(filter.fallback.counts->hard - 1)) +
                        Fallback::words_for(filter.points.count);
  auto* vectors = reinterpret_cast<uint4*>(bitmaps.words(0));
  share.for_each(reinterpret_cast<const uint4*>(end) - vectors, [&](int i) { vectors[i] = {}; });
}

// Between two packed queries.
__device__ inline float packed_distance(const PackedRows& packed, int first, int second) {
  using Pairs = Pack<uint32_t>;
  float sum = 0;
#pragma unroll 8
  for (int chunk = 0; chunk < 2 * packed.slices; ++chunk) {
    const Pairs a = *reinterpret_cast<const Pairs*>(packed.chunk(first, chunk));
    const Pairs b = *reinterpret_cast<const Pairs*>(packed.chunk(second, chunk));
#pragma unroll
    for (int i = 0; i < Pairs::kCount; ++i) {
      if (chunk == (2 * packed.slices) - 1 && 2 * i >= kChunkColumns - kLengthColumns) break;
      const float2 x = ptx::widen_pair<Half>(a[i]);
      const float2 y = ptx::widen_pair<Half>(b[i]);
      sum = fmaf(x.x - y.x, x.x - y.x, fmaf(x.y - y.y, x.y - y.y, sum));
    }
  }
  return sqrtf(sum) / 2;
}

// Raises the leader's threshold to cover the query's neighbours, unless that would take in too much.
__device__ inline bool try_to_follow(const FilterParams& filter, int query, int leader) {
  const QueryState own = filter.queries[query];
  QueryState& led_by = filter.queries[leader];
  if (own.batch.begin != led_by.batch.begin) return false;
  if (led_by.threshold == kInfinity) return true;
  if (own.threshold == kInfinity || filter.metric == MetricId::inner_product) return false;
  // The factor covers the rounding of the sum, for any number of features.
  const float reach = (1 + 0x1p-6F) * (packed_distance(filter.packed_x, query, leader) +
                                       filter.bound.max_distance(own.kth_score, own.length));
  if (reach > led_by.length / 2) return false;
  atomicMax(reinterpret_cast<int*>(&led_by.threshold),
            __float_as_int(filter.bound.enclosing_threshold(reach, led_by.length)));
  return true;
}

__device__ inline void choose_leaders(const FilterParams& filter, Share share) {
  const Fallback& fallback = filter.fallback;
  share.for_each_with_warp(fallback.counts->hard, [&](int rank) {
    Leader leader{-1, rank, rank};
    if (rank < fallback.counts->hard) {
      const int query = fallback.sorted[rank];
      const int first = rank - fallback.rank_in_group[query];
      if (first == rank) leader.last = rank + fallback.group_sizes[fallback.group_of[query]] - 1;
      if (first == rank || !try_to_follow(filter, query, fallback.sorted[first])) leader.query = query;
    }
    // A warp's leaders stay together, since they share a batch or a few.
    const uint32_t leading = __ballot_sync(kFullMask, leader.query >= 0);
    const int slot = warp_shuffle(
        lane_index() == 0 && leading != 0 ? atomicAdd(&fallback.counts->leaders, __popc(leading)) : 0, 0);
    if (leader.query >= 0) fallback.leaders[slot + __popc(leading & bits_below(lane_index()))] = leader;
  });
}

// A block's 32 leaders, in shared memory. Each warp scores them against 64 points at a time.
struct LeaderTile {
  static constexpr int kLeaders = 32;
  static constexpr int kWarpPoints = 64;
  static constexpr int kBlockPoints = kWarpPoints * kBlockThreads / kWarpThreads;
  static constexpr int kStagedSlices = 25;
  using Scores = float[kLeaders / 16][kWarpPoints / 8][4];

  Pack<uint32_t> chunks[2 * kStagedSlices][kLeaders];
  struct {
    PointRange batch;  // Empty past the last leader.
    int query;
    float threshold;
    int first_bitmap, last_bitmap;
  } leaders[kLeaders];

  __device__ void stage(const PackedRows& packed, int first_slice, int slices) {
    __syncthreads();
#pragma unroll 4
    for (int chunk = warp_index(); chunk < 2 * slices; chunk += kBlockThreads / kWarpThreads) {
      chunks[chunk][lane_index()] = *reinterpret_cast<const Pack<uint32_t>*>(
          packed.chunk(leaders[lane_index()].query, (2 * first_slice) + chunk));
    }
    __syncthreads();
  }

  // The points come straight from global memory, where eight rows' chunks are one line.
  __device__ __forceinline__ void score(const PackedRows& points, int first_point, int first_slice,
                                        int slices, Scores& scores) const {
    const auto* words =
        reinterpret_cast<const uint32_t*>(points.chunk(first_point, 2 * first_slice)) + lane_index();
    constexpr int kChunkWords = kChunkStride / sizeof(uint32_t);
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, words += 2 * kChunkWords) {
      uint32_t y[kWarpPoints / 8][2];
#pragma unroll
      for (int i = 0; i < kWarpPoints / 4; ++i) {
        y[i / 2][i % 2] = words[(i / 2 * kWarpThreads) + (i % 2 * kChunkWords)];
      }
#pragma unroll
      for (int m = 0; m < kLeaders / 16; ++m) {
        const ptx::Fragment x = ptx::ldmatrix<false>(
            ptx::shared_address(&chunks[(2 * slice) + (lane_index() / 16)][(16 * m) + (lane_index() % 16)]));
#pragma unroll
        for (int n = 0; n < kWarpPoints / 8; ++n) ptx::mma_sync<Half>(scores[m][n], x, y[n][0], y[n][1]);
      }
    }
  }

  __device__ __forceinline__ void mark(const MemberBitmaps& bitmaps, int first_point, uint2 alive,
                                       const Scores& scores) const {
#pragma unroll
    for (int row = 0; row < kLeaders / 8; ++row) {
      const auto& leader = leaders[(8 * row) + (lane_index() / 4)];
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        uint32_t bits = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (scores[row / 2][(4 * word) + (i / 2)][(row % 2 * 2) + (i % 2)] < leader.threshold) {
            bits |= 1U << ((i / 2 * 8) + (i % 2));
          }
        }
        const int first = first_point + (word * kWarpThreads);
        bits = (bits << (lane_index() % 4 * 2)) & (word == 0 ? alive.x : alive.y) &
               bits_below(leader.batch.end - first) & ~bits_below(leader.batch.begin - first);
        if (bits == 0) continue;
#pragma unroll 1
        for (int i = leader.first_bitmap; i <= leader.last_bitmap; ++i) {
          atomicOr(bitmaps.words(i) + (first / kWarpThreads), bits);
        }
      }
    }
  }
};

__device__ inline void mark_members(const FilterParams& filter, Share share, LeaderTile& tile) {
  const Fallback& fallback = filter.fallback;
  const MemberBitmaps bitmaps(fallback);
  const int count = fallback.counts->leaders;
  const auto tiles = static_cast<int>(divide_up(count, LeaderTile::kLeaders));
  const int splits =
      tiles <= share.count / 2 ? share.count / tiles : static_cast<int>(divide_up(4 * share.count, tiles));
  const int slices = filter.packed_x.slices;
  for (int part = share.index; part < tiles * splits; part += share.count) {
    const int index = (part % tiles * LeaderTile::kLeaders) + lane_index();
    const Leader leader = fallback.leaders[min(index, count - 1)];
    const QueryState state = filter.queries[leader.query];
    const PointRange batch = state.batch;
    __syncthreads();
    if (warp_index() == 0) {
      tile.leaders[lane_index()] = {index < count ? batch : PointRange{}, leader.query, state.threshold,
                                    bitmaps.index_of(leader.first), bitmaps.index_of(leader.last)};
    }
    const bool is_resident = slices <= LeaderTile::kStagedSlices;
    if (is_resident) tile.stage(filter.packed_x, 0, slices);

    const int end = __reduce_max_sync(kFullMask, batch.end);
    const int begin = (__reduce_min_sync(kFullMask, batch.begin) & -LeaderTile::kWarpPoints) +
                      (part / tiles * LeaderTile::kBlockPoints);
    for (int block_first = begin; block_first < end; block_first += splits * LeaderTile::kBlockPoints) {
      const int first = block_first + (warp_index() * LeaderTile::kWarpPoints);
      const bool is_in_batch =
          __any_sync(kFullMask, first < batch.end && first + LeaderTile::kWarpPoints > batch.begin);
      const uint2 alive =
          is_in_batch ? *reinterpret_cast<const uint2*>(fallback.alive + (first / kWarpThreads)) : uint2{};
      const bool has_points = (alive.x | alive.y) != 0;
      if (is_resident ? !has_points : __syncthreads_or(has_points) == 0) continue;
      LeaderTile::Scores scores = {};
      for (int slice = 0; slice < slices; slice += LeaderTile::kStagedSlices) {
        const int staged = min(slices - slice, LeaderTile::kStagedSlices);
        if (!is_resident) tile.stage(filter.packed_x, slice, staged);
        if (has_points) tile.score(filter.points.rows, first, slice, staged, scores);
      }
      if (has_points) tile.mark(bitmaps, first, alive, scores);
    }
  }
}

}  // namespace backreel::detail::gpu::nearest
