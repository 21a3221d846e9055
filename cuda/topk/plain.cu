#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/topk/bitonic_sort.cuh"
#include "cuda/topk/block_group.cuh"
#include "cuda/topk/plan.h"
#include "cuda/topk/radix_select.cuh"

// A block, or a block group, takes a row and radix-selects straight from global memory, each block on a
// contiguous part of the window. The kernel reads the window several times, but takes any dtype and any k.
namespace backreel::detail::gpu::topk {
namespace {

constexpr int kWideThreads = 512;
constexpr int kWideDigitBits = 11;
// Wide digits save a pass, but a short row does not repay clearing and scanning their histogram.
constexpr int kMinWideLength = 4096;

// Some consecutive scores of a row.
template <class T>
struct RowPart {
  static constexpr int kInFlight = 8;

  const T* row;
  int64_t stride;
  Range positions;
  bool largest;

  __device__ int64_t size() const { return positions.size(); }
  __device__ T operator[](int64_t i) const { return row[(positions.begin + i) * stride]; }
  __device__ RankKey<T> key(T score) const { return rank_key(score, largest); }
  __device__ RankKey<T> key_at(int64_t position) const { return key(row[position * stride]); }
};

// For a window of more than k scores, of which this block has `own`.
template <class T, class Select, class Blocks>
__device__ void select_part(Select& select, const RowPart<T>& own, uint32_t window_size, uint32_t k,
                            Blocks& blocks, const TopKParams::Output& output) {
  constexpr int kKeyBits = 8 * sizeof(T);
  auto cutoff = select.find_cutoff(own, {0, kKeyBits, k, window_size}, 0, blocks);
  uint32_t first_slot = 0;
  if constexpr (!Blocks::kIsSingle) {
    const auto [above, equal] = select.count_keys(own, cutoff);
    const uint32_t earlier_ties = min(blocks.exclusive_sum(equal), cutoff.ties);
    first_slot = blocks.exclusive_sum(above) + earlier_ties;
    cutoff.ties -= earlier_ties;
  }
  select.compact(own, cutoff, [&](uint32_t slot, int64_t index, T /*score*/) {
    output.set(first_slot + slot, own.positions.begin + index);
  });
}

// Sorts a row's output in place. Each read looks up the key again, so the sort needs no scratch.
template <class T>
struct OutputSlots {
  const RowPart<T>& scores;
  const TopKParams::Output& output;
  int64_t count;

  __device__ SortItem<RankKey<T>> get(int64_t slot) const {
    const int64_t position = output.get(slot);
    return SortItem<RankKey<T>>::of(scores.key_at(position), static_cast<uint32_t>(position));
  }
  __device__ void set(int64_t slot, const SortItem<RankKey<T>>& item) const {
    output.set(slot, item.position());
  }
};

// Stages that stay within a chunk run in shared memory, and only the others in global memory.
template <int Threads, class T, class Blocks>
__device__ void sort_output(const OutputSlots<T>& all, ThreadGroup threads, Blocks& blocks) {
  constexpr int kChunk = Threads * 8 * sizeof(uint32_t) / sizeof(RankKey<T>);
  __shared__ SortItem<RankKey<T>> buffer[kChunk];
  const int chunk_merge = last_merge_for(min(all.count, int64_t{kChunk}));
  const auto merge_in_chunks = [&](int first_merge, int top, int last_merge) {
    for (int64_t start = int64_t{blocks.part()} * kChunk; start < all.count;
         start += blocks.parts() * kChunk) {
      const SharedSlots<RankKey<T>> chunk{buffer, static_cast<int>(min(all.count - start, int64_t{kChunk}))};
#pragma unroll 4
      for (int i = threadIdx.x; i < chunk.count; i += Threads) chunk.set(i, all.get(start + i));
      run_merges(chunk, first_merge, top, last_merge, {static_cast<int>(threadIdx.x), Threads},
                 [] { __syncthreads(); });
#pragma unroll 1
      for (int i = threadIdx.x; i < chunk.count; i += Threads) all.set(start + i, chunk.get(i));
    }
  };
  for (int merge = chunk_merge; merge <= last_merge_for(all.count); ++merge) {
    int top = merge;
    for (; top > chunk_merge; top -= kFusedStages) {
      blocks.sync();
      run_stages(all, top, top == merge, threads);
    }
    blocks.sync();
    const bool is_first = merge == chunk_merge;
    merge_in_chunks(is_first ? kFusedStages : merge, is_first ? kFusedStages : top, merge);
  }
}

template <class T, int Threads, int DigitBits, class Blocks>
__global__ void __launch_bounds__(Threads, 1024 / Threads)
    topk_plain(const TopKParams params, Blocks blocks) {
  __shared__ RadixSelect<RankKey<T>, Threads, DigitBits> select;
  select.reset();
  const ThreadGroup threads{static_cast<int>((blocks.part() * Threads) + threadIdx.x),
                            blocks.parts() * Threads};
  for (int64_t i = blockIdx.x / blocks.parts(); i < params.rows(); i += gridDim.x) {
    const TopKParams::Row row = params.row(i);
    const Range window = params.window(row);
    const TopKParams::Output output = params.output(row);
    const auto part_start = [&](int part) { return window.begin + (window.size() * part / blocks.parts()); };
    const RowPart<T> own{static_cast<const T*>(params.scores) + params.first_score(row),
                         params.inner,
                         {part_start(blocks.part()), part_start(blocks.part() + 1)},
                         params.largest};
    if (window.size() > params.k) {
      select_part(select, own, static_cast<uint32_t>(window.size()), static_cast<uint32_t>(params.k), blocks,
                  output);
    } else {
      for (int64_t slot = threads.thread_rank; slot < params.k; slot += threads.size) {
        output.set(slot, slot < window.size() ? window.begin + slot : -1);
      }
    }
    if (params.sorted) {
      sort_output<Threads>(OutputSlots<T>{own, output, min(params.k, window.size())}, threads, blocks);
    }
  }
}

template <class T>
void launch_split(Gpu device, const TopKParams& params, int parts) {
  // The barrier's counter, a histogram for each digit, and two counts for each part.
  const int workspace_size = 1 + (divide_up(8 * sizeof(T), kWideDigitBits) << kWideDigitBits) + (2 * parts);
  const Scratch<uint32_t> workspaces(device, params.rows() * workspace_size);
  check_cuda(cudaMemsetAsync(workspaces.data(), 0, params.rows() * workspace_size * sizeof(uint32_t),
                             stream_of(device)),
             "clear scratch memory");
  launch_grid(device, {.blocks = params.rows() * parts, .threads = kWideThreads, .cooperative = true},
              topk_plain<T, kWideThreads, kWideDigitBits, BlockGroup>, params,
              BlockGroup(parts, workspaces.data(), workspace_size));
}

}  // namespace

void launch_plain_topk(Gpu device, const TopKParams& params, int parts) {
  const int64_t blocks = std::min(params.rows(), kMaxBlocks);
  visit_float(params.dtype, [&]<class T>() {
    if (parts > 1) return launch_split<T>(device, params, parts);
    if (params.length < kMinWideLength) {
      return launch_grid(device, {blocks, 64}, topk_plain<T, 64, 8, SingleBlock>, params, SingleBlock{});
    }
    launch_grid(device, {blocks, kWideThreads}, topk_plain<T, kWideThreads, kWideDigitBits, SingleBlock>,
                params, SingleBlock{});
  });
}

}  // namespace backreel::detail::gpu::topk
