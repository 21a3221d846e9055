#pragma once

#include "cuda/gemm/sm90/shared_storage.cuh"

// The Hopper kernel's producer: one thread in each block, which fills the pipeline's stages by TMA.
namespace backreel::detail::gpu::gemm_sm90 {

// For a box of one matrix of a batch, which starts at `index` along its M or N axis.
template <ptx::Major Order>
__device__ TmaCoordinates coordinates_in_matrix(int index, int k, int matrix) {
  return Order == ptx::Major::k ? tma_coordinates(index, k, matrix) : tma_coordinates(k, index, matrix);
}

// The loads of one tile, at each step of K. A block loads its own columns of b, unless they are gathered, and
// multicasts every other box of the rows of a to both blocks.
template <class Gemm>
class TileLoads {
 public:
  __device__ TileLoads(const Gemm& gemm, const Tile& tile) : gemm_(gemm), tile_(tile) {}

  __device__ void load(int step, Stage& stage, ptx::Mbarrier& full) const {
    full.arrive_expect_tx((Gemm::kGathers ? 0 : sizeof(stage.b)) + (a_boxes() * Box<T>::kBytes));
    for_each_of_b(step, [&](int offset, const CUtensorMap& map, const TmaCoordinates& at) {
      ptx::tma_load(stage.b + offset, map, at, full);
    });
    for_each_of_a(step, [&](int offset, const CUtensorMap& map, const TmaCoordinates& at) {
      ptx::tma_load_multicast<kClusterBlocks>(stage.a + offset, map, at, full);
    });
  }

  // Only one of the tiles that share a box asks for it. If all did, the requests would crowd out the loads.
  __device__ void prefetch(int step) const {
    const auto ask = [](int, const CUtensorMap& map, const TmaCoordinates& at) {
      ptx::tma_prefetch(map, at);
    };
    if (tile_.is_top_of_band) for_each_of_b(step, ask);
    if (tile_.is_leftmost) for_each_of_a(step, ask);
  }

 private:
  using T = typename Gemm::Element;
  static constexpr int kSide = kTileK<T>;

  __device__ int a_boxes() const { return (tile_.rows + kSide - 1) / kSide; }
  __device__ int k_at(int step) const { return tile_.k_begin + (step * kSide); }

  template <class Visit>
  __device__ void for_each_of_a(int step, const Visit& visit) const {
#pragma unroll 1
    for (int box = ptx::cluster_rank(); box < a_boxes(); box += kClusterBlocks) {
      visit(box * Box<T>::kBytes, gemm_.map_of_a(tile_),
            gemm_.coordinates_of_a(tile_, tile_.row + (box * kSide), k_at(step)));
    }
  }

  template <class Visit>
  __device__ void for_each_of_b(int step, const Visit& visit) const {
    if constexpr (!Gemm::kGathers) {
#pragma unroll
      for (int box = 0; box < kBlockColumns / kSide; ++box) {
        visit(box * Box<T>::kBytes, gemm_.map_of_b(tile_),
              gemm_.coordinates_of_b(tile_, block_column(tile_) + (box * kSide), k_at(step)));
      }
    }
  }

  const Gemm& gemm_;
  Tile tile_;
};

template <class Gemm>
__device__ void produce(const Gemm& gemm, SharedStorage& shared) {
  constexpr int kStepsToScheduleTile = 6;
  constexpr int kPrefetchDistance = 2;
  PipelineState<kStages> state;
  for (PipelineState<kQueuedTiles> queue;; queue.advance()) {
    const Tile tile = shared.wait_for_tile(queue);
    if (tile.rows == 0) break;
    const TileLoads<Gemm> loads(gemm, tile);
    const int steps = steps_of<typename Gemm::Element>(tile);
    for (int step = 0; step < steps; ++step, state.advance()) {
      if (ptx::cluster_rank() == kSchedulerRank && step == max(steps - kStepsToScheduleTile, 0)) {
        shared.tile_wanted.arrive();
      }
      loads.load(step, shared.stages[state.stage()], shared.pipeline.producer_acquire(state));
      if (step + kPrefetchDistance < steps) loads.prefetch(step + kPrefetchDistance);
    }
  }
  // The producer's tail: the block must still be there when the other one's last releases arrive.
  for (int i = 0; i < kStages; ++i, state.advance()) shared.pipeline.producer_acquire(state);
}

// Memory would idle for microseconds while the kernel sets up and picks its first tiles. These are only
// hints, so they need not wait for the kernel before. One warp of each block calls it.
template <class Gemm>
__device__ void prefetch_at_start(const Gemm& gemm) {
  constexpr int kCacheLineBytes = 128;
  const IndexView& sizes = gemm.groups.sizes;
  if (const int offset = lane_index() * kCacheLineBytes;
      sizes.data != nullptr && offset < gemm.groups.count * (sizes.is_64_bit ? 8 : 4)) {
    ptx::prefetch_l2(static_cast<const std::byte*>(sizes.data) + offset);
  }
  if (ptx::elect_one()) gemm.prefetch_at_start();
}

}  // namespace backreel::detail::gpu::gemm_sm90
