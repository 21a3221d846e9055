#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/ptx.cuh"
#include "cuda/topk/bitonic_sort.cuh"
#include "cuda/topk/plan.h"
#include "cuda/topk/row_scores.cuh"

// 8, 16 or 32 lanes take a row and hold its keys in registers. They find the k-th best key by bisection,
// counting the keys that reach each probe. There is no block-wide barrier.
namespace backreel::detail::gpu::topk {
namespace {

constexpr int kThreads = 64;

// Shared memory for the sorted output of one row, in items.
BACKREEL_HOST_DEVICE int sort_slots(const TopKParams& params) {
  return SharedSlots<uint32_t>::padded(static_cast<int>(Range{0, params.length}.clamp(params.k)));
}

// A row has `Lanes` lanes, each with `Count` scores in each of `Segments` segments.
template <int Lanes, int Segments, int Count>
class ShortRow {
 public:
  static constexpr int kMaxLength = Lanes * Segments * Count;

  // Rows past the last run with an empty window, since warp collectives need every lane.
  __device__ ShortRow(const TopKParams& params, int64_t index)
      : params_(params),
        exists_(index < params.rows()),
        row_(params.row(exists_ ? index : 0)),
        scores_(params, row_) {
    const Range window = exists_ ? params.window(row_) : Range{0, 0};
    size_ = static_cast<int>(window.size());
    k_ = static_cast<int>(min(params.k, window.size()));
#pragma unroll
    for (int s = 0; s < Segments; ++s) {
      const int start = start_of(s);
      inside_[s] = bits_before(static_cast<int>(window.end) - start) &
                   ~bits_before(static_cast<int>(window.begin) - start);
    }
  }

  __device__ void select(SortItem<uint32_t>* sort_buffer) const {
    uint32_t selected[Segments];
    find_selected(selected);
    const TopKParams::Output output = params_.output(row_);
    if (params_.sorted) {
      write_sorted(selected, sort_buffer, output);
    } else {
      for_each_in_order(selected, [&](int slot, int position) { output.set(slot, position); });
    }
    if (!exists_) return;
#pragma unroll 1
    for (int64_t slot = k_ + threads().thread_rank; slot < params_.k; slot += Lanes) output.set(slot, -1);
  }

 private:
  static constexpr int kSubwarps = Lanes / kSubwarpLanes;
  using Masks = uint32_t[Segments];
  using Keys = uint32_t[Segments][Count];

  __device__ static ThreadGroup threads() { return {static_cast<int>(threadIdx.x % Lanes), Lanes}; }
  __device__ static int start_of(int s) {
    return ((s * kSubwarps) + (subwarp_index() % kSubwarps)) * kSegmentScores;
  }

  // 0 outside the window.
  __device__ void load_keys(Keys& keys) const {
    float scores[Segments][Count];
    scores_.load<kSubwarps * kSegmentScores>(start_of(0), inside_, scores);
#pragma unroll
    for (int s = 0; s < Segments; ++s) {
#pragma unroll
      for (int bit = 0; bit < Count; ++bit) keys[s][bit] = rank_key(scores[s][bit], params_.largest);
    }
    bool whole = true;
    for (const uint32_t bits : inside_) whole = whole && __popc(bits) == Count;
    if (__all_sync(kFullMask, whole)) return;
#pragma unroll
    for (int s = 0; s < Segments; ++s) {
#pragma unroll
      for (int bit = 0; bit < Count; ++bit) keys[s][bit] = has_bit(inside_[s], bit) ? keys[s][bit] : 0;
    }
  }

  // For a probe above 0.
  __device__ static uint32_t mark_at_least(const uint32_t (&keys)[Count], uint32_t probe) {
    // Two independent dependency chains.
    uint32_t low = 0;
    uint32_t high = 0;
#pragma unroll
    for (int bit = (Count / 2) - 1; bit >= 0; --bit) {
      ptx::shift_in_comparison(low, keys[bit], probe);
      ptx::shift_in_comparison(high, keys[bit + (Count / 2)], probe);
    }
    return low + (high << (Count / 2));
  }

  struct KeyRange {
    uint32_t estimate, best;
  };

  // The estimate is the smallest of the maxima of k / 2 or more subsets of the row. In a shuffled row it lies
  // a little below the k-th best key, which saves probes.
  __device__ KeyRange estimate_range(const Keys& keys) const {
    uint32_t quarters[4] = {};
#pragma unroll
    for (int s = 0; s < Segments; ++s) {
#pragma unroll
      for (int bit = 0; bit < Count; ++bit) quarters[bit % 4] = max(quarters[bit % 4], keys[s][bit]);
    }
    const uint32_t halves[2] = {max(quarters[0], quarters[1]), max(quarters[2], quarters[3])};
    const uint32_t best = max(halves[0], halves[1]);
    uint32_t estimate = k_ > 2 * Lanes ? min(halves[0], halves[1]) : best;
    if (k_ > 4 * Lanes) estimate = min(min(quarters[0], quarters[1]), min(quarters[2], quarters[3]));
    // Negating turns the maximum into a minimum that skips 0, the maximum of a subset outside the window.
    return {0 - warp_max<Lanes>(0 - estimate), warp_max<Lanes>(best)};
  }

  __device__ void find_selected(Masks& selected) const {
    Keys keys;
    load_keys(keys);

    const auto [estimate, best] = estimate_range(keys);

    // The k-th best key, without its unused bits, lies in [lower, upper]. `selected` marks the keys that are
    // `lower` or more, and `above` those above `upper`.
    const int unused_bits = unused_key_bits(params_.dtype);
    uint32_t lower = 0;
    uint32_t upper = best >> unused_bits;
    uint32_t probe = max(estimate >> unused_bits, 1U);
    int count_selected = size_;
    int count_above = 0;
    Masks above = {};
#pragma unroll
    for (int s = 0; s < Segments; ++s) selected[s] = inside_[s];
    for (;;) {
      const bool searching = count_selected > k_ && lower < upper;
      if (!__any_sync(kFullMask, searching)) break;
      Masks marked;
      int count = 0;
#pragma unroll
      for (int s = 0; s < Segments; ++s) {
        marked[s] = mark_at_least(keys[s], probe << unused_bits);
        count += __popc(marked[s]);
      }
      count = warp_sum<Lanes>(count);
      if (searching && count >= k_) {
        lower = probe;
        count_selected = count;
#pragma unroll
        for (int s = 0; s < Segments; ++s) selected[s] = marked[s];
      } else if (searching) {
        upper = probe - 1;
        count_above = count;
#pragma unroll
        for (int s = 0; s < Segments; ++s) above[s] = marked[s];
      }
      probe = upper - ((upper - lower) / 2);
    }
    if (__any_sync(kFullMask, count_selected > k_)) drop_late_ties(selected, above, k_ - count_above);
  }

  // Calls visit(s, scan, earlier) for each segment s. `earlier` counts the row's marks before it.
  template <class Visitor>
  __device__ static void scan_segments(const Masks& marked, const Visitor& visit) {
    int earlier_segments = 0;
#pragma unroll
    for (int s = 0; s < Segments; ++s) {
      const MarkScan scan(marked[s]);
      const int running = inclusive_sum<Lanes, kSubwarpLanes>(scan.count());
      visit(s, scan, earlier_segments + running - scan.count());
      if (s + 1 < Segments) earlier_segments += warp_shuffle(running, kWarpThreads - 1);
    }
  }

  __device__ static void drop_late_ties(Masks& selected, const Masks& above, int ties) {
    Masks tied;
#pragma unroll
    for (int s = 0; s < Segments; ++s) tied[s] = selected[s] & ~above[s];
    scan_segments(tied, [&](int s, const MarkScan& scan, int earlier) {
      selected[s] = above[s] | scan.first(ties - earlier);
    });
  }

  // Calls visit(slot, position) for this lane's selected scores.
  template <class Visitor>
  __device__ static void for_each_in_order(const Masks& selected, const Visitor& visit) {
    scan_segments(selected, [&](int s, const MarkScan& scan, int earlier) {
      scan.for_each([&](int bit, int number) {
        visit(earlier + number, start_of(s) + lane_offset() + offset_of_bit(bit));
      });
    });
  }

  __device__ void write_sorted(const Masks& selected, SortItem<uint32_t>* sort_buffer,
                               const TopKParams::Output& output) const {
    SortItem<uint32_t>* items = sort_buffer + (threadIdx.x / Lanes * sort_slots(params_));
    for_each_in_order(selected,
                      [&](int slot, int position) { items[slot] = SortItem<uint32_t>::of(0, position); });
    __syncwarp();
    const auto item = [&](int slot) {
      const uint32_t position = items[slot].position();
      return SortItem<uint32_t>::of(rank_key(scores_[position], params_.largest), position);
    };
    const unsigned row_lanes = bits_below(Lanes) << (lane_index() - threads().thread_rank);
    sort_items(
        items, k_, item, threads(), [row_lanes] { __syncwarp(row_lanes); },
        [&](int rank, uint32_t position) { output.set(rank, position); });
  }

  const TopKParams& params_;
  bool exists_;
  TopKParams::Row row_;
  RowScores scores_;
  int size_, k_;  // The window's size, and k without the padding.
  Masks inside_;
};

template <int Lanes, int Segments, int Count>
__global__ void __launch_bounds__(kThreads) topk_short_rows(const __grid_constant__ TopKParams params) {
  extern __shared__ SortItem<uint32_t> sort_buffer[];
  pdl_sync();
  ShortRow<Lanes, Segments, Count>(params, thread_index() / Lanes).select(sort_buffer);
}

template <int Lanes, int Segments, int Count>
bool launch_if_row_fits(Gpu device, const TopKParams& params) {
  if (params.length > ShortRow<Lanes, Segments, Count>::kMaxLength) return false;
  constexpr int kRows = kThreads / Lanes;
  const int64_t sorted = params.sorted ? kRows * sort_slots(params) : 0;
  launch_grid(device,
              {.blocks = divide_up(params.rows(), kRows),
               .threads = kThreads,
               .shared_bytes = sorted * sizeof(SortItem<uint32_t>),
               .pdl = true},
              topk_short_rows<Lanes, Segments, Count>, params);
  return true;
}

}  // namespace

void launch_short_rows_topk(Gpu device, const TopKParams& params) {
  static_assert(ShortRow<32, 4, 32>::kMaxLength == kMaxShortRowLength);
  const bool fits =
      launch_if_row_fits<8, 1, 4>(device, params) || launch_if_row_fits<8, 1, 16>(device, params) ||
      launch_if_row_fits<8, 1, 32>(device, params) || launch_if_row_fits<16, 1, 32>(device, params) ||
      launch_if_row_fits<32, 1, 32>(device, params) || launch_if_row_fits<32, 2, 32>(device, params) ||
      launch_if_row_fits<32, 4, 32>(device, params);
  if (!fits) throw_cuda_error(cudaErrorInvalidConfiguration, "hold so long a row in a warp");
}

}  // namespace backreel::detail::gpu::topk
