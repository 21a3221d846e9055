#pragma once

#include "cuda/gemm/sm90/shared_storage.cuh"

// The Hopper kernel's producer: one thread in each block, which fills the pipeline's stages by TMA.
namespace backreel::detail::gpu::gemm_sm90 {

// The loads of one tile, at each step of K. A block loads its own columns of b, and multicasts every other
// box of the rows of a to both blocks.
template <class T, ptx::Major BOrder>
class TileLoads {
 public:
  __device__ TileLoads(const Params& params, const Tile& tile)
      : operands_(params.operands(tile)), tile_(tile), matrix_(tile.group * params.b_batch_step) {}

  // An empty group takes one step too. Its boxes arrive as zeros, and so its gradient is written.
  __device__ int steps() const { return max((tile_.k_end - tile_.k_begin + kSide - 1) / kSide, 1); }

  __device__ void load(int step, Stage& stage, ptx::Mbarrier& full) const {
    full.arrive_expect_tx(sizeof(stage.b) + (a_boxes() * Box<T>::kBytes));
    for_each_of_b(step, [&](int offset, const TmaCoordinates& at) {
      ptx::tma_load(stage.b + offset, operands_.b, at, full);
    });
    for_each_of_a(step, [&](int offset, const TmaCoordinates& at) {
      ptx::tma_load_multicast<kClusterBlocks>(stage.a + offset, operands_.a, at, full);
    });
  }

  // Only one of the tiles that share a box asks for it. If all did, the requests would crowd out the loads.
  __device__ void prefetch(int step) const {
    if (tile_.is_top_of_band) {
      for_each_of_b(step, [&](int, const TmaCoordinates& at) { ptx::tma_prefetch(operands_.b, at); });
    }
    if (tile_.column == 0) {
      for_each_of_a(step, [&](int, const TmaCoordinates& at) { ptx::tma_prefetch(operands_.a, at); });
    }
  }

 private:
  static constexpr int kSide = kTileK<T>;

  __device__ bool is_m_grouped() const { return tile_.grouping == Grouping::m; }
  __device__ int a_boxes() const { return (tile_.rows + kSide - 1) / kSide; }
  __device__ int k_at(int step) const { return tile_.k_begin + (step * kSide); }

  template <class Visit>
  __device__ void for_each_of_a(int step, const Visit& visit) const {
#pragma unroll 1
    for (int box = ptx::cluster_rank(); box < a_boxes(); box += kClusterBlocks) {
      const int row = tile_.row + (box * kSide);
      visit(box * Box<T>::kBytes, is_m_grouped() ? ragged_coordinates(row, tile_.row + tile_.rows, k_at(step))
                                                 : ragged_coordinates(k_at(step), tile_.k_end, row));
    }
  }

  template <class Visit>
  __device__ void for_each_of_b(int step, const Visit& visit) const {
    const int k = k_at(step);
#pragma unroll
    for (int box = 0; box < kBlockColumns / kSide; ++box) {
      const int column = block_column(tile_) + (box * kSide);
      const TmaCoordinates in_matrix =
          BOrder == ptx::Major::k ? tma_coordinates(column, k, matrix_) : tma_coordinates(k, column, matrix_);
      visit(box * Box<T>::kBytes, is_m_grouped() ? in_matrix : ragged_coordinates(k, tile_.k_end, column));
    }
  }

  const Operands& operands_;
  Tile tile_;
  int matrix_;
};

template <class T, ptx::Major BOrder>
__device__ void produce(const Params& params, SharedStorage& shared) {
  constexpr int kStepsToScheduleTile = 6;
  constexpr int kPrefetchDistance = 2;
  PipelineState<kStages> state;
  for (PipelineState<kQueuedTiles> queue;; queue.advance()) {
    const Tile tile = shared.wait_for_tile(queue);
    if (tile.rows == 0) break;
    const TileLoads<T, BOrder> loads(params, tile);
    const int steps = loads.steps();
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
__device__ inline void prefetch_at_start(const Params& params) {
  constexpr int kCacheLineBytes = 128;
  const IndexView& sizes = params.groups.sizes;
  if (const int offset = lane_index() * kCacheLineBytes;
      sizes.data != nullptr && offset < params.groups.count * (sizes.is_64_bit ? 8 : 4)) {
    ptx::prefetch_l2(static_cast<const std::byte*>(sizes.data) + offset);
  }
  if (!ptx::elect_one()) return;
  const auto prefetch_share = [](const PrefetchRange& range) {
    if (range.block_bytes > 0)
      ptx::bulk_prefetch(range.data + (blockIdx.x * range.block_bytes), range.block_bytes);
  };
  const auto prefetch = [&](const Operands& operands) {
    ptx::prefetch_tensor_map(operands.a);
    ptx::prefetch_tensor_map(operands.b);
    ptx::prefetch_tensor_map(operands.out);
    prefetch_share(operands.a_prefetch);
    prefetch_share(operands.b_prefetch);
  };
  if (params.has_m_grouped) prefetch(params.m_grouped);
  if (params.has_k_grouped) prefetch(params.k_grouped);
}

}  // namespace backreel::detail::gpu::gemm_sm90
