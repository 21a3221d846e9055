#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/topk/bitonic_sort.cuh"
#include "cuda/topk/block_group.cuh"
#include "cuda/topk/plan.h"
#include "cuda/topk/radix_select.cuh"

// A block, or a block group, takes a row and radix-selects from global memory, each block on a contiguous
// part of the window. It takes any dtype and any k. Each digit is a pass, so a block first filters a long
// part into a list of candidates.
namespace backreel::detail::gpu::topk {
namespace {

constexpr int kWideThreads = 512;
constexpr int kWideDigitBits = 11;
static_assert(BlockGroup::kBufferSize >= 1 << kWideDigitBits);

// Dynamic shared memory, for compaction and then for the sort.
constexpr int kSharedBytesPerThread = 64;

template <class T>
__device__ T* shared_buffer() {
  extern __shared__ __align__(16) std::byte shared[];
  return reinterpret_cast<T*>(shared);
}

// Scores of a row in order of position: consecutive ones, or a list of candidates.
template <class T>
struct RowPart {
  static constexpr int kInFlight = 8;
  static constexpr bool kIsGlobal = true;

  const T* first;
  int64_t stride;
  uint32_t begin, count;
  bool largest;
  const uint32_t* listed = nullptr;  // A list's positions.

  __device__ int64_t size() const { return count; }
  __device__ T operator[](int64_t i) const { return first[i * stride]; }
  __device__ void prefetch(int64_t i) const {
    if (i < size()) ptx::prefetch_l2(first + (i * stride));
  }
  __device__ static uint16_t* staging() { return shared_buffer<uint16_t>(); }
  __device__ uint32_t position(uint32_t i) const { return listed != nullptr ? listed[i] : begin + i; }
  __device__ RankKey<T> key(T score) const { return rank_key(score, largest); }
  __device__ RankKey<T> key_at(int64_t position) const { return key((*this)[position - begin]); }
};

template <class T>
struct SampledScores {
  static constexpr int kInFlight = 8;

  const RowPart<T>& row;
  Sample sample;

  __device__ int size() const { return sample.size(); }
  __device__ RankKey<T> operator[](int i) const { return row.key_at(sample.position(i)); }
  __device__ RankKey<T> key(RankKey<T> loaded) const { return loaded; }
};

// [block, capacity]
template <class T>
struct Lists {
  T* scores;
  uint32_t* positions;
};

// Lists the scores of this block's part that reach a threshold from the window's sample. Gives the part
// itself if they overflow the list, or if the window has fewer than k.
template <class T, class Select, class Blocks>
__device__ RowPart<T> filter_part(Select& select, const RowPart<T>& own, Range window, uint32_t k,
                                  const PlainPlan& plan, const Lists<T>& lists, Blocks& blocks) {
  const SampledScores<T> sampled{own, Sample(window, 0)};
  const auto rank = static_cast<uint32_t>(plan.force_fallback ? 1 : sampled.sample.safe_rank(k));
  const auto estimate =
      select.find_cutoff(sampled, {0, 8 * sizeof(T), rank, static_cast<uint32_t>(sampled.size())}, 0);
  T* scores = lists.scores + (blockIdx.x * plan.capacity);
  uint32_t* positions = lists.positions + (blockIdx.x * plan.capacity);
  // Of the scores that equal the threshold, only the first k can win.
  const uint32_t count = select.compact(own, {.prefix = estimate.prefix << estimate.open_bits, .ties = k},
                                        [&](uint32_t slot, int64_t index, T score) {
                                          if (slot >= plan.capacity) return;
                                          scores[slot] = score;
                                          positions[slot] = own.position(index);
                                        });
  if (blocks.scan(count).total < k || count > plan.capacity) return own;
  return {scores, 1, 0, count, own.largest, positions};
}

// For a window of more than k scores. `own` holds all of this block's that may be among the top k.
template <class T, class Select, class Blocks>
__device__ void select_part(Select& select, const RowPart<T>& own, uint32_t window_size, uint32_t k,
                            Blocks& blocks, const TopKParams::Output& output) {
  constexpr int kKeyBits = 8 * sizeof(T);
  auto cutoff = select.find_cutoff(own, {0, kKeyBits, k, window_size}, 0, blocks);
  uint32_t first_slot = 0;
  if constexpr (!Blocks::kIsSingle) {
    const auto [above, equal] = select.count_keys(own, cutoff);
    const uint32_t earlier_ties = min(blocks.scan(equal).exclusive, cutoff.ties);
    first_slot = blocks.scan(above).exclusive + earlier_ties;
    cutoff.ties -= earlier_ties;
  }
  select.compact(own, cutoff, [&](uint32_t slot, int64_t index, T /*score*/) {
    output.set(first_slot + slot, own.position(index));
  });
}

// Sorts a row's output in place, with no scratch. Between passes a 64-bit slot also holds a 32-bit key. Other
// keys are looked up again at each read.
template <class T>
struct OutputSlots {
  using Item = SortItem<RankKey<T>>;

  const RowPart<T>& scores;
  const TopKParams::Output& output;
  int64_t count;

  __device__ bool holds_keys() const { return sizeof(Item) == 8 && output.is_64_bit; }

  __device__ Item get(int64_t slot, bool is_first_pass = false) const {
    const auto held = static_cast<uint64_t>(output.get(slot));
    const auto position = static_cast<uint32_t>(held);
    return Item::of(holds_keys() && !is_first_pass ? held >> 32 : scores.key_at(position), position);
  }
  __device__ void set(int64_t slot, const Item& item, bool is_last_pass = false) const {
    output.set(slot, (holds_keys() && !is_last_pass ? uint64_t{item.key} << 32 : 0) | item.position());
  }
};

// Stages that stay within a chunk run in shared memory, and only the others in global memory.
template <int Threads, class T, class Blocks>
__device__ void sort_output(const OutputSlots<T>& all, ThreadGroup threads, Blocks& blocks) {
  constexpr int kChunk = Threads * kSharedBytesPerThread / sizeof(SortItem<RankKey<T>>);
  auto* buffer = shared_buffer<SortItem<RankKey<T>>>();
  const int chunk_merge = last_merge_for(min(all.count, int64_t{kChunk}));
  const int final_merge = last_merge_for(all.count);
  const auto merge_in_chunks = [&](int first_merge, int top, int last_merge) {
    const bool is_first = last_merge == chunk_merge, is_last = last_merge == final_merge;
    for (int64_t start = int64_t{blocks.part()} * kChunk; start < all.count;
         start += blocks.parts() * kChunk) {
      const SharedSlots<RankKey<T>> chunk{buffer, static_cast<int>(min(all.count - start, int64_t{kChunk}))};
#pragma unroll 4
      for (int i = threadIdx.x; i < chunk.count; i += Threads) chunk.set(i, all.get(start + i, is_first));
      run_merges(chunk, first_merge, top, last_merge, {static_cast<int>(threadIdx.x), Threads},
                 [] { __syncthreads(); });
#pragma unroll 1
      for (int i = threadIdx.x; i < chunk.count; i += Threads) all.set(start + i, chunk.get(i), is_last);
    }
  };
  for (int merge = chunk_merge; merge <= final_merge; ++merge) {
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
    topk_plain(const TopKParams params, const PlainPlan plan, const Lists<T> lists, Blocks blocks) {
  __shared__ RadixSelect<RankKey<T>, Threads, DigitBits> select;
  static_assert(decltype(select)::kStagingBytes <= Threads * kSharedBytesPerThread);
  select.reset();
  const ThreadGroup threads{static_cast<int>((blocks.part() * Threads) + threadIdx.x),
                            blocks.parts() * Threads};
  for (int64_t i = blockIdx.x / blocks.parts(); i < params.rows(); i += gridDim.x / blocks.parts()) {
    const TopKParams::Row row = params.row(i);
    const Range window = params.window(row);
    const TopKParams::Output output = params.output(row);
    const auto part_start = [&](int part) { return window.begin + (window.size() * part / blocks.parts()); };
    const Range part{part_start(blocks.part()), part_start(blocks.part() + 1)};
    const RowPart<T> own{
        static_cast<const T*>(params.scores) + params.first_score(row) + (part.begin * params.inner),
        params.inner, static_cast<uint32_t>(part.begin), static_cast<uint32_t>(part.size()), params.largest};
    if (window.size() > params.k) {
      const auto k = static_cast<uint32_t>(params.k);
      const bool filters =
          Threads == kWideThreads && plan.capacity > 0 && PlainPlan::filter_pays(window.size(), k);
      const RowPart<T> items = filters ? filter_part(select, own, window, k, plan, lists, blocks) : own;
      select_part(select, items, static_cast<uint32_t>(window.size()), k, blocks, output);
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
void launch(Gpu device, const TopKParams& params, const PlainPlan& plan) {
  const Scratch<T> scores(device, plan.blocks() * plan.capacity);
  const Scratch<uint32_t> positions(device, plan.blocks() * plan.capacity);
  const Lists<T> lists{scores.data(), positions.data()};
  const bool is_wide = plan.parts > 1 || params.length >= PlainPlan::kMinWideLength;
  const int threads = is_wide ? kWideThreads : 64;
  const Grid grid{.blocks = std::min(plan.blocks(), kMaxBlocks),
                  .threads = threads,
                  .shared_bytes = static_cast<size_t>(threads * kSharedBytesPerThread),
                  .cooperative = plan.parts > 1};
  if (plan.parts == 1) {
    return launch_grid(device, grid,
                       is_wide ? topk_plain<T, kWideThreads, kWideDigitBits, SingleBlock>
                               : topk_plain<T, 64, 8, SingleBlock>,
                       params, plan, lists, SingleBlock{});
  }
  const int64_t size = plan.groups * BlockGroup::kWorkspaceSize;
  const Scratch<uint32_t> workspaces(device, size);
  check_cuda(cudaMemsetAsync(workspaces.data(), 0, size * sizeof(uint32_t), stream_of(device)),
             "clear scratch memory");
  launch_grid(device, grid, topk_plain<T, kWideThreads, kWideDigitBits, BlockGroup>, params, plan, lists,
              BlockGroup(plan.parts, workspaces.data()));
}

}  // namespace

void launch_plain_topk(Gpu device, const TopKParams& params, const PlainPlan& plan) {
  visit_float(params.dtype, [&]<class T>() { launch<T>(device, params, plan); });
}

}  // namespace backreel::detail::gpu::topk
