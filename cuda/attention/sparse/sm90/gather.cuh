#pragma once

#include "cuda/attention/sm90/operands.cuh"
#include "cuda/attention/sparse/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/multiprocessors.h"
#include "cuda/primitives/pipeline.cuh"

// What sparse attention's Hopper kernels share. They are persistent, and each work item is a part of a list.
// TMA cannot gather, so a producer warpgroup brings an item's keys by cp.async. Its rows of q, dy or the
// result come through the same pipeline before them, and the consumers keep those in registers.
namespace backreel::detail::gpu::attention_sm90 {

constexpr int kLatentBoxes = LatentShape::kWidth / kBoxColumns;
constexpr int kValueBoxes = LatentShape::kValueWidth / kBoxColumns;
constexpr int kTileHeads = ptx::kWgmmaM;

struct SparseArguments {
  SparseAttentionParams params;
  KeyLists lists;
  uint32_t parts, items;
  int heads;  // Of a group.

  SparseArguments(const SparseAttentionParams& params, const KeyLists& lists, int64_t parts)
      : params(params),
        lists(lists),
        parts(parts),
        items(lists.numbers.size() * parts),
        heads(static_cast<int>(params.heads_per_group())) {}

  // A list's parts run on neighbouring SMs at the same time, so L2 serves all but the first.
  template <class Shared>
  Grid grid(Gpu device) const {
    return {.blocks = std::min<int64_t>(items, planned_multiprocessors(device)),
            .threads = Shared::kThreads,
            .shared_bytes = sizeof(Shared),
            .pdl = true};
  }

  __device__ int length_of(uint32_t item) const { return lists.lengths[item / parts]; }

  // Where the item's group starts in q, or with no `query` in k. It divides in 32 bits, which takes no call.
  template <class T>
  __device__ T* start_of(const Heads& x, uint32_t item, bool by_query = true) const {
    const uint32_t number = static_cast<uint32_t>(lists.numbers.begin) + (item / parts);
    const auto groups = static_cast<uint32_t>(params.groups), queries = static_cast<uint32_t>(params.queries);
    const uint32_t token = number / groups, group = number % groups;
    return by_query ? x.at<T>(token / queries, token % queries, int64_t{group} * heads)
                    : x.at<T>(token / queries, 0, group);
  }

  __device__ SoftmaxStatistics<float>* statistics_of(uint32_t item) const {
    return static_cast<SoftmaxStatistics<float>*>(params.statistics) +
           ((lists.numbers.begin + (item / parts)) * heads);
  }
};

// The producer warpgroup's side of the pipeline. Eight lanes copy a line of 128 bytes. A stage's full barrier
// counts all its threads.
template <class T, int Stages>
class RowGatherer {
 public:
  __device__ RowGatherer(const SparseArguments& arguments, Pipeline<Stages>& pipeline)
      : arguments_(arguments), pipeline_(pipeline) {}

  __device__ int stage() const { return state_.stage(); }

  // Fills the next stage with some of the item's heads of `x`. Heads past the last, and boxes from `boxes`
  // on, are zeros.
  template <int Rows, int StageRows, int Width>
  __device__ __forceinline__ void load_heads(Boxes<T, StageRows, Width>& to, const Heads& x, uint32_t item,
                                             int first_head, int first_column, int boxes) {
    const T* const first = arguments_.start_of<T>(x, item) + first_column + own_column();
    ptx::Mbarrier& full = pipeline_.producer_acquire(state_);
#pragma unroll 1
    for (int row = 0; row < Rows; row += kPassRows) {
      const int head = first_head + row + own_row();
      copy_row(to, row, first + (head * x.head_stride), head < arguments_.heads ? boxes : 0);
    }
    full.arrive_after_cp_async();
    state_.advance();
  }

  // Fills a stage with each tile of the item's keys: `tile_of(stage)` is a Boxes of `Keys` rows. Past the
  // list's end they are zeros. `also(step, full)` may add to a stage.
  template <int Keys>
  __device__ __forceinline__ void load_keys(const auto& tile_of, uint32_t item, int first_column,
                                            const auto& slots_for, const auto& also) {
    const Heads& k = arguments_.params.k;
    const T* const first = arguments_.start_of<T>(k, item, false) + first_column + own_column();
    const int* next = arguments_.lists.keys_of(item / arguments_.parts) + own_row();
    const int length = arguments_.length_of(item);
    int keys[Keys / kPassRows];
    const auto fetch = [&](int slot, int i) {
      const int own = slot + (i * kPassRows);
      keys[i] = own + own_row() < length ? next[own] : -1;
    };
#pragma unroll
    for (int i = 0; i < Keys / kPassRows; ++i) fetch(0, i);
    prefetch_list(item + gridDim.x);

#pragma unroll 1
    for (int slot = 0; slot < slots_for(length); slot += Keys) {
      ptx::Mbarrier& full = pipeline_.producer_acquire(state_);
      also(slot / Keys, full);
      auto& to = tile_of(stage());
#pragma unroll
      for (int i = 0; i < Keys / kPassRows; ++i) {
        const int key = keys[i];
        fetch(slot + Keys, i);
        copy_row(to, i * kPassRows, first + (key * k.token_stride), key >= 0 ? to.kCount : 0);
      }
      full.arrive_after_cp_async();
      state_.advance();
    }
  }

 private:
  static constexpr int kLineLanes = kSwizzleBytes / kPackBytes, kPassRows = kWarpgroupThreads / kLineLanes;

  static __device__ int own_row() { return threadIdx.x % kWarpgroupThreads / kLineLanes; }
  static __device__ int own_column() { return threadIdx.x % kLineLanes * kChunk; }

  template <class Tile>
  static __device__ __forceinline__ void copy_row(Tile& to, int first_row, const T* source, int boxes) {
    const uint32_t own = to.address(0, first_row) + swizzled_offset(own_row(), threadIdx.x % kLineLanes);
#pragma unroll
    for (int box = 0; box < Tile::kCount; ++box) {
      ptx::cp_async_or_zeros(own + (box * Tile::Box::kBytes), source + (box * kBoxColumns), box >= boxes);
    }
  }

  // A list is read a tile ahead, which hides the latency of L2 but not of memory.
  __device__ void prefetch_list(uint32_t item) const {
    const int slot = threadIdx.x % kWarpgroupThreads * (kCacheLineBytes / sizeof(int));
    if (item >= arguments_.items || slot >= arguments_.params.count) return;
    ptx::prefetch_l2(arguments_.lists.keys_of(item / arguments_.parts) + slot);
  }

  const SparseArguments& arguments_;
  Pipeline<Stages>& pipeline_;
  PipelineState<Stages> state_;
};

// A warp's 16 rows of a tile from `first_row`, and a slice of their columns, as the left operand of a GEMM.
template <class Tile>
__device__ __forceinline__ uint32_t fragment_address(const Tile& tile, int first_row, int slice) {
  const uint32_t own =
      tile.address() + swizzled_offset(first_row + (lane_index() % kStep), lane_index() / kStep);
  return (own ^ (slice % 4 * 2 * kPackBytes)) + (slice / 4 * Tile::Box::kBytes);
}

template <class T, int Slices>
__device__ __forceinline__ void load_operand(ptx::RegisterOperand<T, Slices>& operand, const auto& tile,
                                             int first_row) {
#pragma unroll
  for (int i = 0; i < Slices; ++i)
    operand.slices[i] = ptx::ldmatrix<false>(fragment_address(tile, first_row, i));
}

// The same for a box that holds the operand transposed: a warp has 16 of its columns, and a slice is 16 rows.
__device__ __forceinline__ uint32_t transposed_fragment_address(uint32_t box, int slice) {
  const int lane = lane_index();
  return box + (slice * kStep * kSwizzleBytes) +
         swizzled_offset((lane / 16 * 8) + (lane % 8), (2 * warp_in_warpgroup()) + (lane / 8 % 2));
}

template <class T, int Slices>
__device__ __forceinline__ void store_transposed(uint32_t box,
                                                 const ptx::RegisterOperand<T, Slices>& operand) {
#pragma unroll
  for (int i = 0; i < Slices; ++i) {
    ptx::stmatrix_trans(transposed_fragment_address(box, i), operand.slices[i].registers);
  }
}

__device__ inline void sync_warpgroup(int warpgroup) {
  ptx::named_barrier_sync<kWarpgroupThreads>(1 + warpgroup);
}

}  // namespace backreel::detail::gpu::attention_sm90
