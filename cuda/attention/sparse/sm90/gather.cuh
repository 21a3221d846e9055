#pragma once

#include "cuda/attention/sm90/operands.cuh"
#include "cuda/attention/sparse/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/multiprocessors.h"
#include "cuda/primitives/pipeline.cuh"

// What sparse attention's Hopper kernels share. They are persistent, and each work item is a part of a list.
// TMA cannot gather, so a producer warpgroup brings an item's keys by cp.async. Its rows of q, dy or the
// result come through the same pipeline before them, and the consumers copy those out.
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

  // Of a kernel whose items are 64 heads.
  __device__ int first_head(uint32_t item) const { return item % parts * kTileHeads; }

  // Where the item's group starts in q or the like, and in k.
  template <class T>
  __device__ T* heads_of(const Heads& x, uint32_t item) const {
    const auto [batch, query, group] = place_of(item);
    return x.at<T>(batch, query, int64_t{group} * heads);
  }
  template <class T>
  __device__ T* keys_of(uint32_t item) const {
    const auto [batch, query, group] = place_of(item);
    return params.k.at<T>(batch, 0, group);
  }

  // In 32 bits a division takes no call.
  __device__ uint3 place_of(uint32_t item) const {
    const uint32_t number = static_cast<uint32_t>(lists.numbers.begin) + (item / parts);
    const auto groups = static_cast<uint32_t>(params.groups), queries = static_cast<uint32_t>(params.queries);
    return {number / groups / queries, number / groups % queries, number % groups};
  }

  __device__ SoftmaxStatistics<float>* statistics_of(uint32_t item) const {
    return static_cast<SoftmaxStatistics<float>*>(params.statistics) +
           ((lists.numbers.begin + (item / parts)) * heads);
  }
};

// The producer warpgroup's side of `Shared`'s pipeline. Eight lanes copy a line of 128 bytes. A stage's full
// barrier counts all its threads.
template <class T, class Shared>
class RowGatherer {
 public:
  __device__ RowGatherer(const SparseArguments& arguments, Shared& shared)
      : arguments_(arguments), shared_(shared) {}

  // Fills the next stage with `Rows` of the item's heads of `x`, from `first_box` on. Heads past the last,
  // and boxes from `end_box` on, are zeros.
  template <int Rows>
  __device__ __forceinline__ void load_heads(const Heads& x, uint32_t item, int first_head, int first_box,
                                             int end_box) {
    const T* const first = arguments_.heads_of<T>(x, item) + own_column(first_box);
    ptx::Mbarrier& full = shared_.pipeline.producer_acquire(state_);
#pragma unroll 1
    for (int row = 0; row < Rows; row += kPassRows) {
      const int head = first_head + row + own_row();
      copy_row(shared_.heads_in(state_), row, first + (head * x.head_stride),
               head < arguments_.heads ? end_box - first_box : 0);
    }
    full.arrive_after_cp_async();
    state_.advance();
  }

  // Fills a stage with each tile of the item's first `slots` keys, which are zeros past the list's end.
  // `also` may add to a stage, and gets its first slot, state and full barrier.
  template <int Keys, bool PrefersL1 = false>
  __device__ __forceinline__ void load_keys(uint32_t item, int slots, int first_box, const auto&... also) {
    const T* const first = arguments_.keys_of<T>(item) + own_column(first_box);
    const int* const list = arguments_.lists.keys_of(item / arguments_.parts);
    const int length = arguments_.length_of(item);
    // Each of a line's lanes holds its keys for one of eight tiles, since such a load waits behind the
    // copies.
    int keys[Keys / kPassRows];
    const auto fetch = [&](int slot) {
#pragma unroll
      for (int i = 0; i < Keys / kPassRows; ++i) {
        const int own = slot + (threadIdx.x % kLineLanes * Keys) + (i * kPassRows) + own_row();
        keys[i] = own < length ? list[own] : -1;
      }
    };
    fetch(0);
    prefetch_list(item + gridDim.x);

#pragma unroll 1
    for (unsigned step = 0; step * Keys < slots; ++step, state_.advance()) {
      ptx::Mbarrier& full = shared_.pipeline.producer_acquire(state_);
      (also(step * Keys, state_, full), ...);
      auto& to = shared_.keys_in(state_);
      // A key that fills slot after slot would queue every SM at the same few lines of L2.
      const int neighbour = __shfl_xor_sync(kFullMask, keys[0], kLineLanes);
      if (PrefersL1 || __any_sync(kFullMask, max(keys[0], 0) == neighbour)) {
        copy_keys<true>(to, first, keys, step);
      } else {
        copy_keys<false>(to, first, keys, step);
      }
      full.arrive_after_cp_async();
      if ((step + 1) % kLineLanes == 0) fetch((step + 1) * Keys);
    }
  }

 private:
  static constexpr int kLineLanes = kSwizzleBytes / kPackBytes, kPassRows = kWarpgroupThreads / kLineLanes;

  static __device__ int own_row() { return threadIdx.x % kWarpgroupThreads / kLineLanes; }
  static __device__ int own_column(int box) {
    return (box * kBoxColumns) + (threadIdx.x % kLineLanes * kChunk);
  }

  template <bool UsesL1 = false, class Tile>
  static __device__ __forceinline__ void copy_row(Tile& to, int first_row, const T* source, int boxes) {
    const uint32_t own = to.address(0, first_row) + swizzled_offset(own_row(), threadIdx.x % kLineLanes);
#pragma unroll
    for (int box = 0; box < Tile::kCount; ++box) {
      ptx::cp_async_or_zeros<UsesL1>(own + (box * Tile::Box::kBytes), source + (box * kBoxColumns),
                                     box >= boxes);
    }
  }

  template <bool UsesL1, int Passes>
  __device__ __forceinline__ void copy_keys(auto& to, const T* first, const int (&keys)[Passes],
                                            unsigned step) const {
#pragma unroll
    for (int i = 0; i < Passes; ++i) {
      const int key = __shfl_sync(kFullMask, keys[i], step, kLineLanes);
      copy_row<UsesL1>(to, i * kPassRows, first + (key * arguments_.params.k.token_stride),
                       key >= 0 ? to.kCount : 0);
    }
  }

  __device__ void prefetch_list(uint32_t item) const {
    const int slot = threadIdx.x % kWarpgroupThreads * (kCacheLineBytes / sizeof(int));
    if (item >= arguments_.items || slot >= arguments_.params.count) return;
    ptx::prefetch_l2(arguments_.lists.keys_of(item / arguments_.parts) + slot);
  }

  const SparseArguments& arguments_;
  Shared& shared_;
  typename decltype(Shared::pipeline)::State state_;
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
  for (int i = 0; i < Slices; ++i) {
    operand.slices[i] = ptx::ldmatrix<false>(fragment_address(tile, first_row, i));
  }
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

// Once the whole warpgroup has finished with a stage, one of its threads calls `first` and arrives.
__device__ __forceinline__ void release_stage(ptx::Mbarrier& empty, int warpgroup, const auto&... first) {
  sync_warpgroup(warpgroup);
  if (warp_in_warpgroup() == 0 && ptx::elect_one()) {
    (first(), ...);
    empty.arrive();
  }
}

}  // namespace backreel::detail::gpu::attention_sm90
