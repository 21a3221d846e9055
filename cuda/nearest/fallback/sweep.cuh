#pragma once

#include "cuda/nearest/fallback/estimator.cuh"
#include "cuda/nearest/fallback/members.cuh"
#include "cuda/nearest/select.cuh"
#include "cuda/nearest/tile_lists.cuh"

// The second filter. A block estimates the distances of a tile of sorted queries from all its members, to
// nearly the precision of f64. The few that may still be neighbours get their exact distance. If too many tie
// even so, all members do.
namespace backreel::detail::gpu::nearest {

// In shared memory. The whole block calls these.
class Sweep {
 public:
  template <class T>
  __device__ void search(const NearestParams& params, const FilterParams& filter, const TileWork& work) {
    load_queries(filter, work);
    estimator_.start<T>(params, tile_.queries);
    tile_.start_lists(params, filter.fallback.lists, work);
    const bool is_decided = for_each_member(filter, work, [&](int count) {
      estimator_.for_each_tile<T>(params, tile_.queries, rows_, count, [&](int first) {
        tile_.for_each_query([&](int i) {
          take_estimates(params, i, rows_ + first, min(count - first, Tile::kPoints));
          make_room(filter.fallback.lists.capacity, i);
        });
      });
      return __syncthreads_or(has_given_up()) == 0;
    });
    if (is_decided) {
      tile_.for_each_query(
          [&](int i) { make_exact<T>(params, i, params.distances != nullptr || work.splits > 1); });
    } else {
      tile_.start_lists(params, filter.fallback.lists, work);
      for_each_member(filter, work, [&](int count) {
        tile_.offer_exactly<T>(params, count, [&](int64_t i) { return rows_[i]; }, panel_);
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
          for (uint32_t bits = words[i]; bits != 0; bits &= bits - 1) {
            rows_[slot++] = (tile * kPackedTileRows) + (i * kWarpThreads) + __ffs(bits) - 1;
          }
        }
      }
      __syncthreads();
      const int count = filled_;
      for (int i = threadIdx.x; i < count; i += kBlockThreads) {
        rows_[i] = filter.points.row_at(rows_[i], filter.points.batch_of(rows_[i]));
      }
      __syncthreads();
      if (!take(count)) return false;
    } while (__syncthreads_or(tile < end) != 0);
    return true;
  }

  // Until make_exact, a list's items hold intervals in place of distances.
  __device__ static Interval interval_of(const Neighbour& item) { return bits_as<Interval>(item.distance); }

  // The k-th least of upper(0) to upper(count - 1) is a threshold, since k points are sure to be that near.
  template <class Upper>
  __device__ float lower_threshold(int query, int count, const Upper& upper) {
    // Flips a float's bits into an order, and back.
    const auto flip = [](uint32_t bits, bool is_negative) { return is_negative ? ~bits : bits ^ 0x80000000; };
    const float before = thresholds_[query];
    const uint32_t kth = kth_least(count, tile_.lists[query].k(),
                                   [&](int i) { return flip(__float_as_uint(upper(i)), signbit(upper(i))); });
    const float threshold =
        kth == kNoKey ? before : fminf(before, __uint_as_float(flip(kth, kth < 0x80000000)));
    __syncwarp();
    if (lane_index() == 0) thresholds_[query] = threshold;
    __syncwarp();
    return threshold;
  }

  __device__ void take_estimates(const NearestParams& params, int query, const int* rows, int count) {
    const auto is_allowed = [&](int i) { return tile_.may_choose(params, query, rows[i]); };
    float threshold = thresholds_[query];
    if (threshold == kInfinity) {
      threshold = lower_threshold(query, count, [&](int i) {
        return is_allowed(i) ? estimator_.interval(query, i).upper : kInfinity;
      });
    }
    for (int i = lane_index(); i < count; i += kWarpThreads) {
      const Interval interval = estimator_.interval(query, i);
      if (interval.lower <= threshold && is_allowed(i)) {
        tile_.lists[query].append({bits_as<double>(interval), rows[i]});
      }
    }
  }

  __device__ void narrow(int query) {
    NeighbourList& list = tile_.lists[query];
    const int count = list.count();
    if (count <= list.k()) return;
    const float threshold =
        lower_threshold(query, count, [&](int i) { return interval_of(list.items()[i]).upper; });
    list.truncate(compact(list.items(), count,
                          [&](const Neighbour& item) { return interval_of(item).lower <= threshold; }));
  }

  // A query that gives up gets a threshold of NaN, which nothing passes.
  __device__ void make_room(int capacity, int query) {
    NeighbourList& list = tile_.lists[query];
    if (list.count() <= capacity - Tile::kPoints) return;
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
    if (count > 1 || needs_distances) list.measure<T>(params, tile_.queries[query]);
  }

  ListedTile tile_;
  union {
    Estimator estimator_;
    Panel<Tile> panel_;
  };
  float thresholds_[Tile::kQueries];
  PointRange points_;  // Of all the tile's queries.
  int rows_[kMaxRows];
  int reserved_, filled_;
};

}  // namespace backreel::detail::gpu::nearest
