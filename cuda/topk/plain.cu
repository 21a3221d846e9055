#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/topk/bitonic_sort.cuh"
#include "cuda/topk/block_group.cuh"
#include "cuda/topk/launchers.h"
#include "cuda/topk/radix_select.cuh"

// A radix select straight from global memory. It reads a window several times, but takes any dtype and any k.
namespace backreel::detail::gpu::selection {
namespace {

constexpr int kWideThreads = 512;
constexpr int kWideDigitBits = 11;
// They save a pass, but a short row does not repay clearing and scanning their histogram.
constexpr int kShortestForWideDigits = 4096;

// Some consecutive scores of a row.
template <class T>
struct Stretch {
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
__device__ void list_best(Select& select, const Stretch<T>& own, uint32_t window_size, uint32_t k,
                          Blocks& blocks, const TopKParams::Answers& answers) {
  constexpr int kKeyBits = 8 * sizeof(T);
  auto cut = select.find_cut(own, {0, kKeyBits, k, window_size}, 0, blocks);
  uint32_t first_slot = 0;
  if constexpr (!Blocks::kIsAlone) {
    const auto [above, equal] = select.tally(own, cut);
    const uint32_t earlier_ties = min(blocks.sum_over_earlier_pieces(equal), cut.ties);
    first_slot = blocks.sum_over_earlier_pieces(above) + earlier_ties;
    cut.ties -= earlier_ties;
  }
  select.list_winners(own, cut, [&](uint32_t slot, int64_t index, T /*score*/) {
    answers.set(first_slot + slot, own.positions.begin + index);
  });
}

// A row's answers as slots to sort. Their keys are looked up at each read, so that a sort needs no scratch.
template <class T>
struct AnswerSlots {
  const Stretch<T>& scores;
  const TopKParams::Answers& answers;
  int64_t count;

  __device__ Ranked<RankKey<T>> get(int64_t slot) const {
    const int64_t position = answers.get(slot);
    return Ranked<RankKey<T>>::of(scores.key_at(position), static_cast<uint32_t>(position));
  }
  __device__ void set(int64_t slot, const Ranked<RankKey<T>>& item) const {
    answers.set(slot, item.position());
  }
};

// The stages that stay within a chunk run in shared memory, and only the others on the answers themselves.
template <int Threads, class T, class Blocks>
__device__ void sort_answers(const AnswerSlots<T>& all, Team team, Blocks& blocks) {
  constexpr int kChunk = Threads * 8 * sizeof(uint32_t) / sizeof(RankKey<T>);
  __shared__ Ranked<RankKey<T>> room[kChunk];
  const int chunk_merge = last_merge_for(min(all.count, int64_t{kChunk}));
  const auto merge_in_chunks = [&](int first_merge, int top, int last_merge) {
    for (int64_t start = int64_t{blocks.piece()} * kChunk; start < all.count;
         start += blocks.pieces() * kChunk) {
      const SharedSlots<RankKey<T>> chunk{room, static_cast<int>(min(all.count - start, int64_t{kChunk}))};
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
    for (; top > chunk_merge; top -= kStagesAtOnce) {
      blocks.sync();
      run_stages(all, top, top == merge, team);
    }
    blocks.sync();
    const bool is_first = merge == chunk_merge;
    merge_in_chunks(is_first ? kStagesAtOnce : merge, is_first ? kStagesAtOnce : top, merge);
  }
}

template <class T, int Threads, int DigitBits, class Blocks>
__global__ void __launch_bounds__(Threads, 1024 / Threads)
    topk_plain(const TopKParams params, Blocks blocks) {
  __shared__ RadixSelect<RankKey<T>, Threads, DigitBits> select;
  select.reset();
  const Team team{static_cast<int>((blocks.piece() * Threads) + threadIdx.x), blocks.pieces() * Threads};
  for (int64_t i = blockIdx.x / blocks.pieces(); i < params.rows(); i += gridDim.x) {
    const TopKParams::Row row = params.row(i);
    const Range window = params.window(row);
    const TopKParams::Answers answers = params.answers(row);
    const auto piece_start = [&](int piece) {
      return window.begin + (window.size() * piece / blocks.pieces());
    };
    const Stretch<T> own{static_cast<const T*>(params.scores) + params.first_score(row),
                         params.inner,
                         {piece_start(blocks.piece()), piece_start(blocks.piece() + 1)},
                         params.largest};
    if (window.size() > params.k) {
      list_best(select, own, static_cast<uint32_t>(window.size()), static_cast<uint32_t>(params.k), blocks,
                answers);
    } else {
      for (int64_t slot = team.member; slot < params.k; slot += team.size) {
        answers.set(slot, slot < window.size() ? window.begin + slot : -1);
      }
    }
    if (params.best_first) {
      sort_answers<Threads>(AnswerSlots<T>{own, answers, min(params.k, window.size())}, team, blocks);
    }
  }
}

template <class T>
void launch_split(Gpu device, const TopKParams& params, int pieces) {
  // The arrivals, a histogram for each digit, and two counts for each piece.
  const int board_size = 1 + (divide_up(8 * sizeof(T), kWideDigitBits) << kWideDigitBits) + (2 * pieces);
  const Scratch<uint32_t> boards(device, params.rows() * board_size);
  check_cuda(cudaMemsetAsync(boards.data(), 0, params.rows() * board_size * sizeof(uint32_t),
                             GpuRuntime::of(device).stream()),
             "clear scratch memory");
  launch_grid(device, {.blocks = params.rows() * pieces, .threads = kWideThreads, .cooperative = true},
              topk_plain<T, kWideThreads, kWideDigitBits, Crew>, params,
              Crew(pieces, boards.data(), board_size));
}

}  // namespace

void launch_plain_topk(Gpu device, const TopKParams& params, int pieces) {
  const int64_t blocks = std::min(params.rows(), kMaxBlocks);
  visit_float(params.dtype, [&]<class T>() {
    if (pieces > 1) return launch_split<T>(device, params, pieces);
    if (params.length < kShortestForWideDigits) {
      return launch_grid(device, {blocks, 64}, topk_plain<T, 64, 8, LoneBlock>, params, LoneBlock{});
    }
    launch_grid(device, {blocks, kWideThreads}, topk_plain<T, kWideThreads, kWideDigitBits, LoneBlock>,
                params, LoneBlock{});
  });
}

}  // namespace backreel::detail::gpu::selection
