#pragma once

#include "cuda/nearest/distances.cuh"
#include "cuda/nearest/lists_plan.h"
#include "cuda/primitives/bitonic.cuh"
#include "cuda/primitives/launch.cuh"

// A query's best k points so far, which one warp keeps.
namespace backreel::detail::gpu::nearest {

struct NeighbourSlots {
  Neighbour* items;
  int count;

  __device__ Neighbour get(int slot) const { return items[slot]; }
  __device__ void set(int slot, const Neighbour& item) const { items[slot] = item; }
};

// Best first. It is long, and has many callers.
__device__ __noinline__ inline void sort_neighbours(Neighbour* items, int count) {
  if (count > 2 * kWarpThreads) {
    return bitonic::run_merges(NeighbourSlots{items, count}, bitonic::kFusedStages, bitonic::kFusedStages,
                               bitonic::last_merge_for(count), {lane_index(), kWarpThreads},
                               [] { __syncwarp(); });
  }
  // For a few a rank sort is faster: each counts those that beat it.
  const int slots[] = {lane_index(), kWarpThreads + lane_index()};
  const Neighbour own[] = {slots[0] < count ? items[slots[0]] : Neighbour{},
                           slots[1] < count ? items[slots[1]] : Neighbour{}};
  int ranks[2] = {};
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const Neighbour other = items[i];
    ranks[0] += other.beats(own[0]) ? 1 : 0;
    if (count > kWarpThreads) ranks[1] += other.beats(own[1]) ? 1 : 0;
  }
  __syncwarp();
  if (slots[0] < count) items[ranks[0]] = own[0];
  if (slots[1] < count) items[ranks[1]] = own[1];
  __syncwarp();
}

// It lives in shared memory, and its items in global memory. Any lane may offer or append a point, and the
// whole warp calls the rest.
class NeighbourList {
 public:
  __device__ void start(Neighbour* items, int k) {
    __syncwarp();
    if (lane_index() == 0) {
      items_ = items;
      k_ = k;
      count_ = 0;
      set_kth({});
    }
    __syncwarp();
  }

  __device__ Neighbour* items() const { return items_; }
  __device__ int k() const { return k_; }
  __device__ int count() const {
    __syncwarp();
    const int count = count_;
    __syncwarp();
    return count;
  }
  // As of the last trim. It is none while there are fewer.
  __device__ Neighbour kth() const { return {kth_distance_, kth_row_}; }

  __device__ void append(Neighbour point) { items_[atomicAdd(&count_, 1)] = point; }
  __device__ bool offer(Neighbour point) {
    const bool is_better = point.beats(kth());
    if (is_better) append(point);
    return is_better;
  }

  __device__ void truncate(int count) {
    if (lane_index() == 0) count_ = count;
    __syncwarp();
  }

  // Sorts, and keeps the best k.
  __device__ void trim() {
    const int sorted = count();
    sort_neighbours(items_, sorted);
    if (lane_index() == 0 && sorted >= k_) set_kth(items_[k_ - 1]);
    truncate(min(sorted, k_));
  }

  __device__ void make_room() {
    if (count() > list_limit(k_)) trim();
  }

  // Once it is trimmed.
  __device__ void answer(const NearestParams& params, int64_t query) const {
    const int found = count();
    for (int64_t rank = lane_index(); rank < params.k; rank += kWarpThreads)
      params.answer(query, rank, rank < found ? items_[rank] : Neighbour{});
  }

 private:
  __device__ void set_kth(Neighbour kth) {
    kth_distance_ = kth.distance;
    kth_row_ = kth.row;
  }

  Neighbour* items_;
  int k_, count_;
  double kth_distance_;  // Shared memory takes no Neighbour, which has a constructor.
  int64_t kth_row_;
};

// Offers row_at(0) to row_at(count - 1), a lane to a point, and trims.
template <class T, class RowAt>
__device__ void offer_rows(const NearestParams& params, int64_t query, int64_t count, const RowAt& row_at,
                           NeighbourList& list) {
  for (int64_t first = 0; first < count; first += kWarpThreads) {
    list.make_room();
    if (const int64_t i = first + lane_index(); i < count) {
      const int64_t row = row_at(i);
      if (params.allows(query, row)) list.offer({exact_distance<T>(params, query, row), row});
    }
  }
  list.trim();
}

// For a kernel whose warps take the queries in turn, each with one list for all of its own.
class WarpLists {
 public:
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 4;
  static constexpr int kBlockWarps = kThreads / kWarpThreads;

  WarpLists(Gpu device, const NearestParams& params)
      : blocks_(std::clamp<int64_t>(divide_up(params.batch_x.rows, kBlockWarps), 1,
                                    kBlocksPerSm * traits_of(device).multiprocessors)),
        items_(device, std::min(blocks_ * kBlockWarps, params.batch_x.rows) *
                           warp_list_capacity(kept_neighbours(params))) {}

  Grid grid() const { return {.blocks = blocks_, .threads = kThreads, .pdl = true}; }
  Neighbour* items() const { return items_.data(); }

  // Calls search(query, list) with an empty list.
  template <class Search>
  __device__ static void for_each_query(const NearestParams& params, Neighbour* items, const Search& search) {
    __shared__ NeighbourList lists[kBlockWarps];
    const int k = kept_neighbours(params);
    const int64_t warp = thread_index() / kWarpThreads;
    for (int64_t query = warp; query < params.batch_x.rows; query += gridDim.x * kBlockWarps) {
      lists[warp_index()].start(items + (warp * warp_list_capacity(k)), k);
      search(query, lists[warp_index()]);
    }
  }

 private:
  int64_t blocks_;
  Scratch<Neighbour> items_;
};

}  // namespace backreel::detail::gpu::nearest
