#pragma once

#include "cuda/nearest/fallback/members.cuh"
#include "cuda/nearest/select.cuh"
#include "cuda/nearest/tile_lists.cuh"

// The second filter. A block compares a tile of sorted queries with all its members, in f32 and from the
// stored rows, so that a Euclidean distance errs by a fraction of itself however far its points are from the
// centre. The few that may still be neighbours get their exact distance. If too many tie even so, all members
// do.
namespace backreel::detail::gpu::nearest {

// In shared memory. The whole block calls these.
class Sweep {
 public:
  template <class T>
  __device__ void search(const NearestParams& params, const FilterParams& filter, const TileWork& work) {
    load_queries(filter, work);
    const auto row_at = [&](int64_t i) { return rows_[i]; };
    tile_.start_lists(params, filter.fallback.lists, work);
    const bool is_decided = for_each_member(filter, work, [&](int count) {
      estimate<T>(params, filter, count, row_at);
      return __syncthreads_or(has_given_up()) == 0;
    });
    if (is_decided) {
      tile_.for_each_query(
          [&](int i) { make_exact<T>(params, i, params.distances != nullptr || work.splits > 1); });
    } else {
      tile_.start_lists(params, filter.fallback.lists, work);
      for_each_member(filter, work, [&](int count) {
        tile_.offer_exactly<T>(params, count, row_at, exact_panel_);
        return true;
      });
    }
    tile_.finish(params, filter.fallback.lists, work);
  }

 private:
  using Tile = ListedTile::QueryTile;
  static constexpr int kMaxRows = 2048;

  __device__ void load_queries(const FilterParams& filter, const TileWork& work) {
    if (warp_index() == 0) {
      const int i = lane_index();
      const bool exists = i < work.tile_queries();
      const int query = filter.fallback.sorted[work.first_query() + (exists ? i : 0)];
      const PointRange batch = filter.queries[query].batch;
      tile_.queries[i] = exists ? query : -1;
      tile_.batches[i] = exists ? Range{batch.begin, batch.end} : Range{0, 0};
      norms_[i] = filter.query_norms != nullptr ? filter.query_norms[query] : 1;
      thresholds_[i] = kInfinity;
      const PointRange all{__reduce_min_sync(kFullMask, batch.begin),
                           __reduce_max_sync(kFullMask, batch.end)};
      if (i == 0) points_ = all;
    }
    __syncthreads();
  }

  // Puts as many of this split's members in rows_ as fit, and calls take(count), until that returns false.
  // A thread reads the bits of a packed tile at a time.
  template <class Take>
  __device__ __forceinline__ bool for_each_member(const FilterParams& filter, const TileWork& work,
                                                  const Take& take) {
    const MemberBitmaps bitmaps(filter.fallback);
    const auto* tiles =
        reinterpret_cast<const Pack<uint32_t>*>(bitmaps.words(bitmaps.index_of(work.first_query())));
    const auto end = static_cast<int>(divide_up(points_.end, kPackedTileRows));
    int tile = (points_.begin / kPackedTileRows) + work.split + (threadIdx.x * work.splits);
    do {
      if (threadIdx.x == 0) {
        reserved_ = 0;
        filled_ = 0;
      }
      __syncthreads();
      for (; tile < end; tile += kBlockThreads * work.splits) {
        Pack<uint32_t> words = tiles[tile];
        if ((words[0] | words[1] | words[2] | words[3]) == 0) continue;
        // Past the last point, the bits are the next bitmap's.
        int members = 0;
#pragma unroll
        for (int i = 0; i < words.kCount; ++i) {
          words[i] &= bits_below(points_.end - (tile * kPackedTileRows) - (i * kWarpThreads));
          members += __popc(words[i]);
        }
        int slot = atomicAdd(&reserved_, members);
        if (slot + members > kMaxRows) break;
        atomicAdd(&filled_, members);
#pragma unroll
        for (int i = 0; i < words.kCount; ++i) {
          for (uint32_t bits = words[i]; bits != 0; bits &= bits - 1)
            rows_[slot++] = (tile * kPackedTileRows) + (i * kWarpThreads) + __ffs(bits) - 1;
        }
      }
      __syncthreads();
      const int count = filled_;
      for (int i = threadIdx.x; i < count; i += kBlockThreads)
        rows_[i] = filter.points.row_at(rows_[i], filter.points.batch_of(rows_[i]));
      __syncthreads();
      if (!take(count)) return false;
    } while (__syncthreads_or(tile < end) != 0);
    return true;
  }

  // Until make_exact, a list's items hold intervals in place of distances.
  __device__ static Interval interval_of(const Neighbour& item) { return bits_as<Interval>(item.distance); }

  template <class T, class RowAt>
  __device__ __forceinline__ void estimate(const NearestParams& params, const FilterParams& filter, int count,
                                           const RowAt& row_at) {
    const int features = static_cast<int>(params.features);
    PanelStream<T, float, Tile, RowAt> stream(params, tile_, count, row_at, panel_);
    for (int first = 0; first < count; first += Tile::kPoints) {
      const auto row_of = [&](int p) {
        return first + Tile::thread_point(p) < count ? rows_[first + Tile::thread_point(p)] : -1;
      };
      const auto norm_of = [&](int row) {
        return filter.points.norms != nullptr && row >= 0 ? filter.points.norms[row] : 1;
      };
      // For a cosine, what gives a point the query's length. Otherwise it is 1.
      float ratios[kThreadTile][kThreadTile];
#pragma unroll
      for (int p = 0; p < kThreadTile; ++p) {
        const float inverse = __frcp_rn(norm_of(row_of(p)));
#pragma unroll
        for (int q = 0; q < kThreadTile; ++q) ratios[q][p] = norms_[Tile::thread_query(q)] * inverse;
      }
      Panel<float, Tile>::Sums sums = {};
      stream.for_each_panel(first, [&] {
        if (params.metric == MetricId::inner_product)
          return panel_.for_each_term(
              [&](int q, int p, float x, float y) { sums[q][p] = fmaf(x, y, sums[q][p]); });
        panel_.for_each_term([&](int q, int p, float x, float y) {
          const float difference = fmaf(y, ratios[q][p], -x);
          sums[q][p] = fmaf(difference, difference, sums[q][p]);
        });
      });
#pragma unroll
      for (int p = 0; p < kThreadTile; ++p) {
        const int row = row_of(p);
        const float norm = norm_of(row);
#pragma unroll
        for (int q = 0; q < kThreadTile; ++q) {
          const int i = Tile::thread_query(q);
          const Interval interval =
              params.metric == MetricId::euclidean
                  ? euclidean_interval(sums[q][p], features)
                  : angular_interval(params.metric, sums[q][p], norms_[i], norm, features);
          if (interval.lower <= thresholds_[i] && tile_.may_choose(params, i, row))
            tile_.lists[i].append({bits_as<double>(interval), row});
        }
      }
      tile_.for_each_query([&](int i) { make_room(filter.fallback.lists.capacity, i); });
    }
  }

  // Drops the points that k others are sure to beat.
  __device__ void narrow(int query) {
    NeighbourList& list = tile_.lists[query];
    // Flips a float's bits into an order, and back.
    const auto flip = [](uint32_t bits, bool is_negative) { return is_negative ? ~bits : bits ^ 0x80000000; };
    const int count = list.count();
    const uint32_t kth = kth_least(count, list.k(), [&](int i) {
      const float upper = interval_of(list.items()[i]).upper;
      return flip(__float_as_uint(upper), signbit(upper));
    });
    if (kth == kNoKey) return;
    const float threshold = __uint_as_float(flip(kth, kth < 0x80000000));
    if (lane_index() == 0) thresholds_[query] = threshold;
    list.truncate(compact(list.items(), count,
                          [&](const Neighbour& item) { return interval_of(item).lower <= threshold; }));
  }

  // A query that gives up gets a threshold of NaN, which nothing passes.
  __device__ void make_room(int capacity, int query) {
    NeighbourList& list = tile_.lists[query];
    if (list.count() <= (thresholds_[query] == kInfinity ? list_limit(list.k()) : capacity - Tile::kPoints))
      return;
    narrow(query);
    if (list.count() <= capacity - (2 * Tile::kPoints)) return;
    if (lane_index() == 0) thresholds_[query] = std::numeric_limits<float>::quiet_NaN();
    list.truncate(0);
  }

  __device__ bool has_given_up() const {
    return is_nan(thresholds_[Tile::thread_query(lane_index() % kThreadTile)]);
  }

  template <class T>
  __device__ void make_exact(const NearestParams& params, int query, bool needs_distances) {
    narrow(query);
    NeighbourList& list = tile_.lists[query];
    const int count = list.count();
    if (count == 1 && !needs_distances) return;
    for (int i = lane_index(); i < count; i += kWarpThreads) {
      Neighbour& item = list.items()[i];
      item.distance = exact_distance<T>(params, tile_.queries[query], item.row);
    }
  }

  ListedTile tile_;
  union {
    Panel<float, Tile> panel_;
    Panel<double, Tile> exact_panel_;
  };
  float norms_[Tile::kQueries];
  float thresholds_[Tile::kQueries];
  PointRange points_;  // Of all the tile's queries.
  int rows_[kMaxRows];
  int reserved_, filled_;
};

}  // namespace backreel::detail::gpu::nearest
