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
  const auto rank_of = [&](const Neighbour& item) {
    int rank = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) rank += Neighbour(items[i]).beats(item) ? 1 : 0;
    return rank;
  };
  const int ranks[] = {rank_of(own[0]), count > kWarpThreads ? rank_of(own[1]) : 0};
  __syncwarp();
  if (slots[0] < count) items[ranks[0]] = own[0];
  if (slots[1] < count) items[ranks[1]] = own[1];
  __syncwarp();
}

// It lives in shared memory, and its items anywhere. Any lane may offer or append a point, and the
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

  // Past `room` it only counts.
  __device__ void append(Neighbour point, int room = std::numeric_limits<int>::max()) {
    if (const int slot = atomicAdd(&count_, 1); slot < room) items_[slot] = point;
  }
  __device__ bool offer(Neighbour point) {
    const bool is_better = point.beats(kth());
    if (is_better) append(point);
    return is_better;
  }

  __device__ void truncate(int count) {
    if (lane_index() == 0) count_ = count;
    __syncwarp();
  }

  // Gives each item its exact distance, a lane to a point.
  template <class T>
  __device__ void measure(const NearestParams& params, int64_t query) {
    const int listed = count();
    for (int i = lane_index(); i < listed; i += kWarpThreads) {
      items_[i].distance = exact_distance<T>(params, query, items_[i].row);
    }
  }

  // Sorts, and keeps the best k.
  __device__ void trim() {
    const int sorted = count();
    if (sorted > 1) sort_neighbours(items_, sorted);
    if (lane_index() == 0 && sorted >= k_) set_kth(items_[k_ - 1]);
    truncate(min(sorted, k_));
  }

  __device__ void make_room() {
    if (count() > list_limit(k_)) trim();
  }

  // Once it is trimmed.
  __device__ void answer(const NearestParams& params, int64_t query) const {
    const int found = count();
    for (int64_t rank = lane_index(); rank < params.k; rank += kWarpThreads) {
      params.answer(query, rank, rank < found ? items_[rank] : Neighbour{});
    }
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
  // A list this short is in shared memory.
  static constexpr int kSharedItems = 192;

  struct Memory {
    Neighbour* items;
    int capacity;

    // Gives this warp's list, empty and with room for `count`.
    __device__ NeighbourList& start(const NearestParams& params, int count) const {
      __shared__ NeighbourList lists[kBlockWarps];
      __shared__ Pack<char, sizeof(Neighbour)> shared[kBlockWarps][kSharedItems];
      lists[warp_index()].start(count <= kSharedItems ? reinterpret_cast<Neighbour*>(shared[warp_index()])
                                                      : items + (first_query() * capacity),
                                kept_neighbours(params));
      return lists[warp_index()];
    }
  };

  WarpLists(Gpu device, int64_t queries, int capacity)
      : blocks_(std::clamp<int64_t>(divide_up(queries, kBlockWarps), 1,
                                    kBlocksPerSm * traits_of(device).multiprocessors)),
        capacity_(capacity),
        items_(device, capacity <= kSharedItems ? 0 : std::min(blocks_ * kBlockWarps, queries) * capacity) {}

  Grid grid() const { return {.blocks = blocks_, .threads = kThreads, .pdl = true}; }
  Memory memory() const { return {items_.data(), capacity_}; }

  __device__ static int64_t first_query() { return thread_index() / kWarpThreads; }
  __device__ static int step() { return gridDim.x * kBlockWarps; }

 private:
  int64_t blocks_;
  int capacity_;
  Scratch<Neighbour> items_;
};

}  // namespace backreel::detail::gpu::nearest
