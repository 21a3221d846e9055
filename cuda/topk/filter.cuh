#pragma once

#include "cuda/topk/row_set.cuh"
#include "cuda/topk/estimate.cuh"
#include "cuda/topk/compaction.cuh"
#include "cuda/topk/tile.cuh"
#include "cuda/topk/totals.h"

namespace backreel::detail::gpu::selection {

// One read of one piece of a bundle's window, which turns the scores that pass a bar into candidates. The
// block takes a batch at a time, a tile for each warp.
template <class T, int Threads, int Width>
class Filter {
 public:
  // The pieces are nearly equal, and meet where tiles do.
  __device__ Filter(const TopKParams& params, const LongRowsPlan& plan, Bundle<Threads, Width>& bundle,
                    int piece, int pieces)
      : params_(params),
        plan_(plan),
        bundle_(bundle),
        scores_{static_cast<const T*>(params.scores) + params.first_score(bundle.row(0)), params.inner,
                bundle.rows()},
        tile_(shared_memory() + plan.tiles_offset(), scores_),
        window_(bundle.window()),
        skew_(tile_.skew(window_.begin)) {
    const auto span = static_cast<uint32_t>(window_.end - origin());
    const uint32_t share = (((span + kTile - 1) / kTile) + pieces - 1) / pieces * kTile;
    start_ = min(piece * share, span);
    end_ = start_ + min(share, span - start_);
  }

  // Each row's candidates then include the k best scores of the piece that pass the row's first bar. If fewer
  // pass, they are just those. Without `guesses`, all do.
  __device__ void run(bool guesses) {
    bundle_.own_count() = 0;
    if (start_ == end_) return;

    // The first tiles arrive while the bar is worked out, but the sample must not queue behind them.
    // Nothing further is prefetched: ties make a guess so slow that the L2 cache would have dropped it.
    const bool uses_sample = guesses && window_.size() > bundle_.capacity();
    if (uses_sample) draw_sample(sample(), scores_, bundle_);
    request_batch();
    const int64_t least_key = uses_sample ? guess_least_key(sample(), bundle_, plan_.pieces > 1) : 0;
    Bar bar(guesses && plan_.misleading_sample ? Bar::kAboveAllKeys : least_key, params_.largest);

    for (;;) {
      take_batch(bar);
      start_ += kBatch;
      if (start_ >= end_) break;
      request_batch();
      if (plan_.keeps_prefetching) prefetch_next_batch();
    }
    __syncthreads();
  }

 private:
  static constexpr int kWarps = Threads / kWarpThreads;
  static constexpr int kTile = Tile<T, Width>::kPositions;
  static constexpr int kBatch = kWarps * kTile;

  __device__ int64_t origin() const { return window_.begin - skew_; }
  __device__ Sample sample() const { return {window_, skew_, bundle_.capacity()}; }
  // Where this warp's tile starts in a batch, and the part of this batch that belongs to the piece.
  __device__ static int own_tile() { return warp_index() * kTile; }
  __device__ int batch_begin() const { return start_ == 0 ? skew_ : 0; }
  __device__ int batch_end() const { return static_cast<int>(min(end_ - start_, uint32_t{kBatch})); }

  __device__ void request_batch() const {
    tile_.request(origin() + (start_ + own_tile()), batch_begin() - own_tile(), batch_end() - own_tile());
  }

  __device__ void prefetch_next_batch() const {
    const uint32_t next = start_ + kBatch + own_tile();
    if (next + kTile <= end_) tile_.prefetch(origin() + next);
  }

  __device__ void take_batch(Bar& bar) {
    const int own_run = own_tile() + tile_.own_offset();
    uint32_t left = bits_below(batch_end() - own_run) & ~bits_below(batch_begin() - own_run);
    if (bundle_.own_row() >= scores_.rows) left = 0;
    tile_.wait();
    for (;;) {
      left = append(left & tile_.passes(bar), static_cast<uint32_t>(origin()) + start_ + own_run);
      const unsigned full_rows = __ballot_sync(kWholeWarp, bundle_.own_count() > bundle_.capacity());
      if (full_rows == 0) [[likely]]
        return;
      make_room(full_rows, bar);
    }
  }

  // Counts the marked scores of a batch, and adds them in order of position. Returns those that found no
  // room.
  __device__ uint32_t append(uint32_t marked, uint32_t run_start) {
    const Totals totals = sum_over_row(__popc(marked));
    const int first_slot = bundle_.own_count() + static_cast<int>(totals.earlier);
    bundle_.own_count() += static_cast<int>(totals.all);
    Candidate* slot = bundle_.candidates(bundle_.own_row(), 0).data() + first_slot;
    Candidate* const end = slot + min(__popc(marked), bundle_.capacity() - first_slot);
#pragma unroll 1
    for (; slot < end; ++slot) {
      const int bit = __ffs(marked) - 1;
      marked &= marked - 1;
      *slot = {tile_.score(bit), run_start + bit};
    }
    return marked;
  }

  // Each full row drops its losers, and sets its bar by what is left.
  __device__ void make_room(unsigned full_rows, Bar& bar) {
#pragma unroll 1
    for (int row = 0; row < Width; ++row) {
      if (!has_bit(full_rows, row)) continue;
      const int64_t least_key = keep_best<Threads>(bundle_.candidates(row, bundle_.capacity()), bundle_.k());
      bundle_.set_count(row, bundle_.k());
      if (row == bundle_.own_row()) bar = Bar(least_key, params_.largest);
    }
  }

  // Over the threads of this thread's row.
  __device__ Totals sum_over_row(uint32_t own) {
    const uint32_t in_warp = inclusive_sum<kWarpThreads, Width>(own);
    uint32_t* counts = workspace<Threads>().warp_counts[turn_ ^= 1];
    if (lane_index() >= kWarpThreads - Width) counts[(warp_index() * Width) + bundle_.own_row()] = in_warp;
    __syncthreads();
    // One sum serves both totals, as the halves of a word.
    static_assert(kBatch < (1 << 16));
    uint32_t both = 0;
#pragma unroll
    for (int first = 0; first < kWarps * Width; first += kWarpThreads) {
      const int i = first + lane_index();
      if (i < kWarps * Width) both += counts[i] * (i / Width < warp_index() ? 0x10001 : 0x10000);
    }
    both = sum_of_lanes<kWarpThreads, Width>(both);
    return {(both & 0xffff) + in_warp - own, both >> 16};
  }

  const TopKParams& params_;
  const LongRowsPlan& plan_;
  Bundle<Threads, Width>& bundle_;
  BundleScores<T> scores_;
  Tile<T, Width> tile_;
  Range window_;
  int skew_;              // How far before the window its first tile starts. That is the origin.
  uint32_t start_, end_;  // Of this batch and of the piece, from the origin.
  int turn_ = 0;
};

}  // namespace backreel::detail::gpu::selection
