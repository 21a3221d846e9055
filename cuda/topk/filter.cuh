#pragma once

#include "cuda/topk/estimate.cuh"
#include "cuda/topk/row_set.cuh"
#include "cuda/topk/tile.cuh"

namespace backreel::detail::gpu::topk {

// One pass over one part of a row set's window, which compacts the scores that pass the threshold into the
// candidate buffer. Each iteration takes a batch: one tile per warp.
template <class T, int Threads, int Width>
class Filter {
 public:
  // The parts are nearly equal, and split at tile boundaries.
  __device__ Filter(const TopKParams& params, const LongRowsPlan& plan, RowSet<Threads, Width>& row_set,
                    int part, int parts)
      : params_(params),
        plan_(plan),
        row_set_(row_set),
        scores_{static_cast<const T*>(params.scores) + params.first_score(row_set.row(0)), params.inner,
                row_set.rows()},
        tile_(shared_memory() + plan.tiles_offset(), scores_),
        window_(row_set.window()),
        misalignment_(tile_.misalignment(window_.begin)) {
    const auto span = static_cast<uint32_t>(window_.end - origin());
    const uint32_t share = (((span + kTile - 1) / kTile) + parts - 1) / parts * kTile;
    start_ = min(part * share, span);
    end_ = start_ + min(share, span - start_);
  }

  // Afterwards each row's candidates include the part's k best scores that pass the initial threshold, or
  // exactly those that pass if they are fewer. Without `estimates`, every score passes.
  __device__ void run(bool estimates) {
    row_set_.own_count() = 0;
    if (start_ == end_) return;

    // The first tiles load during the estimate, but are issued after the sample so as not to delay it.
    const bool uses_sample = estimates && window_.size() > row_set_.capacity();
    if (uses_sample) draw_sample(sample(), scores_, row_set_);
    load_batch();
    if (plan_.prefetches) prefetch_next_batch();
    const int64_t min_key = uses_sample ? estimate_min_key(sample(), row_set_, plan_.parts > 1) : 0;
    Threshold threshold(estimates && plan_.force_fallback ? Threshold::kAboveAllKeys : min_key,
                        params_.largest);

    for (;;) {
      filter_batch(threshold);
      start_ += kBatch;
      if (start_ >= end_) break;
      load_batch();
      // The tiles of a single f32 row keep enough bytes in flight, and more would slow the memory.
      if ((sizeof(T) == 2 || Width > 1) && plan_.prefetches) prefetch_next_batch();
    }
    __syncthreads();
  }

 private:
  static constexpr int kWarps = Threads / kWarpThreads;
  static constexpr int kTile = Tile<T, Width>::kPositions;
  static constexpr int kBatch = kWarps * kTile;

  __device__ int64_t origin() const { return window_.begin - misalignment_; }
  __device__ Sample sample() const { return {window_, misalignment_, plan_.max_sample_size}; }
  // This warp's offset in a batch, and the range of this batch that lies in the part.
  __device__ static int own_tile() { return warp_index() * kTile; }
  __device__ int batch_begin() const { return start_ == 0 ? misalignment_ : 0; }
  __device__ int batch_end() const { return static_cast<int>(min(end_ - start_, uint32_t{kBatch})); }

  __device__ void load_batch() const {
    tile_.load_async(origin() + (start_ + own_tile()), batch_begin() - own_tile(), batch_end() - own_tile());
  }

  __device__ void prefetch_next_batch() const {
    const uint32_t next = start_ + kBatch + own_tile();
    if (next + kTile <= end_) tile_.prefetch(origin() + next);
  }

  __device__ void filter_batch(Threshold& threshold) {
    const int own_first = own_tile() + tile_.own_offset();
    uint32_t pending = bits_below(batch_end() - own_first) & ~bits_below(batch_begin() - own_first);
    if (row_set_.own_row() >= scores_.rows) pending = 0;
    tile_.wait();
    for (;;) {
      pending =
          append(pending & tile_.passes(threshold), static_cast<uint32_t>(origin()) + start_ + own_first);
      const unsigned full_rows = __ballot_sync(kFullMask, row_set_.own_count() > row_set_.capacity());
      if (full_rows == 0) [[likely]]
        return;
      trim_full_rows(full_rows, threshold);
    }
  }

  // Appends a batch's marked scores in order of position. Counts them all, and returns those that overflow.
  __device__ uint32_t append(uint32_t marked, uint32_t first_position) {
    const PrefixSum sum = scan_row(__popc(marked));
    const int first_slot = row_set_.own_count() + static_cast<int>(sum.exclusive);
    row_set_.own_count() += static_cast<int>(sum.total);
    Candidate* slot = row_set_.candidates(row_set_.own_row(), 0).data() + first_slot;
    Candidate* const end = slot + min(__popc(marked), row_set_.capacity() - first_slot);
#pragma unroll 1
    for (; slot < end; ++slot) {
      const int bit = __ffs(marked) - 1;
      marked &= marked - 1;
      *slot = {tile_.score(bit), first_position + bit};
    }
    return marked;
  }

  // Each full row keeps its best k candidates, and raises its threshold to them.
  __device__ void trim_full_rows(unsigned full_rows, Threshold& threshold) {
#pragma unroll 1
    for (int row = 0; row < Width; ++row) {
      if (!has_bit(full_rows, row)) continue;
      const int64_t min_key = keep_best<Threads>(row_set_.candidates(row, row_set_.capacity()), row_set_.k());
      row_set_.set_count(row, row_set_.k());
      if (row == row_set_.own_row()) threshold = Threshold(min_key, params_.largest);
    }
  }

  // Over the threads of this thread's row.
  __device__ PrefixSum scan_row(uint32_t own) {
    const uint32_t in_warp = inclusive_sum<kWarpThreads, Width>(own);
    uint32_t* counts = workspace<Threads>().warp_counts[buffer_index_ ^= 1];
    if (lane_index() >= kWarpThreads - Width) counts[(warp_index() * Width) + row_set_.own_row()] = in_warp;
    __syncthreads();
    // One reduction gives both the prefix and the total, packed in the halves of a word.
    static_assert(kBatch < (1 << 16));
    uint32_t both = 0;
#pragma unroll
    for (int first = 0; first < kWarps * Width; first += kWarpThreads) {
      const int i = first + lane_index();
      if (i < kWarps * Width) both += counts[i] * (i / Width < warp_index() ? 0x10001 : 0x10000);
    }
    both = warp_sum<kWarpThreads, Width>(both);
    return {(both & 0xffff) + in_warp - own, both >> 16};
  }

  const TopKParams& params_;
  const LongRowsPlan& plan_;
  RowSet<Threads, Width>& row_set_;
  RowSetScores<T> scores_;
  Tile<T, Width> tile_;
  Range window_;
  int misalignment_;      // The first tile starts this far before the window, at the origin.
  uint32_t start_, end_;  // The batch's start and the part's end, from the origin.
  int buffer_index_ = 0;
};

}  // namespace backreel::detail::gpu::topk
