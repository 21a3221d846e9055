#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/ptx.cuh"
#include "cuda/topk/bitonic_sort.cuh"
#include "cuda/topk/launchers.h"
#include "cuda/topk/plan.h"
#include "cuda/topk/row_scores.cuh"

// A warp, or part of one, holds a row in its registers and closes in on the k-th best key by counting the
// keys that reach a probe. No warp waits for another.
namespace backreel::detail::gpu::selection {
namespace {

constexpr int kThreads = 64;

// Shared memory for the sorted output of one row, in items.
BACKREEL_HOST_DEVICE int sorting_slots(const TopKParams& params) {
  return SharedSlots<uint32_t>::room_for(static_cast<int>(Range{0, params.length}.clamp(params.k)));
}

// A row has `Lanes` lanes, each with `Count` scores of each of `Runs` runs.
template <int Lanes, int Runs, int Count>
class ShortRow {
 public:
  static constexpr int kLongest = Lanes * Runs * Count;

  // Rows past the last take part with an empty window, since the warp must stay whole.
  __device__ ShortRow(const TopKParams& params, int64_t index)
      : params_(params),
        exists_(index < params.rows()),
        row_(params.row(exists_ ? index : 0)),
        scores_(params, row_) {
    const Range window = exists_ ? params.window(row_) : Range{0, 0};
    size_ = static_cast<int>(window.size());
    k_ = static_cast<int>(min(params.k, window.size()));
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const int start = start_of(run);
      inside_[run] = bits_before(static_cast<int>(window.end) - start) &
                     ~bits_before(static_cast<int>(window.begin) - start);
    }
  }

  __device__ void select(Ranked<uint32_t>* sorting_room) const {
    uint32_t winners[Runs];
    find_winners(winners);
    const TopKParams::Answers answers = params_.answers(row_);
    if (params_.best_first) {
      answer_best_first(winners, sorting_room, answers);
    } else {
      for_each_in_order(winners, [&](int slot, int position) { answers.set(slot, position); });
    }
    if (!exists_) return;
#pragma unroll 1
    for (int64_t slot = k_ + team().member; slot < params_.k; slot += Lanes) answers.set(slot, -1);
  }

 private:
  static constexpr int kOctets = Lanes / kOctetLanes;
  using Masks = uint32_t[Runs];
  using Keys = uint32_t[Runs][Count];

  __device__ static Team team() { return {static_cast<int>(threadIdx.x % Lanes), Lanes}; }
  __device__ static int start_of(int run) {
    return ((run * kOctets) + (octet_index() % kOctets)) * kOctetScores;
  }

  // 0 outside the window.
  __device__ void load_keys(Keys& keys) const {
    float scores[Runs][Count];
    scores_.load<kOctets * kOctetScores>(start_of(0), inside_, scores);
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
#pragma unroll
      for (int bit = 0; bit < Count; ++bit) keys[run][bit] = rank_key(scores[run][bit], params_.largest);
    }
    bool whole = true;
    for (const uint32_t bits : inside_) whole = whole && __popc(bits) == Count;
    if (__all_sync(kWholeWarp, whole)) return;
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
#pragma unroll
      for (int bit = 0; bit < Count; ++bit) keys[run][bit] = has_bit(inside_[run], bit) ? keys[run][bit] : 0;
    }
  }

  // For a probe above 0.
  __device__ static uint32_t mark_at_least(const uint32_t (&keys)[Count], uint32_t probe) {
    // Two halves, so that the steps need not wait for each other.
    uint32_t low = 0;
    uint32_t high = 0;
#pragma unroll
    for (int bit = (Count / 2) - 1; bit >= 0; --bit) {
      ptx::shift_in_comparison(low, keys[bit], probe);
      ptx::shift_in_comparison(high, keys[bit + (Count / 2)], probe);
    }
    return low + (high << (Count / 2));
  }

  struct Survey {
    uint32_t guess, best;
  };

  // The guess is the least maximum of k / 2 or more parts of the row. In a shuffled row it lies a little
  // below the k-th best key, which saves probes.
  __device__ Survey survey(const Keys& keys) const {
    uint32_t quarters[4] = {};
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
#pragma unroll
      for (int bit = 0; bit < Count; ++bit) quarters[bit % 4] = max(quarters[bit % 4], keys[run][bit]);
    }
    const uint32_t halves[2] = {max(quarters[0], quarters[1]), max(quarters[2], quarters[3])};
    const uint32_t best = max(halves[0], halves[1]);
    uint32_t guess = k_ > 2 * Lanes ? min(halves[0], halves[1]) : best;
    if (k_ > 4 * Lanes) guess = min(min(quarters[0], quarters[1]), min(quarters[2], quarters[3]));
    // Negating turns the maximum into a minimum that skips 0, which is what a part outside the window gives.
    return {0 - max_of_lanes<Lanes>(0 - guess), max_of_lanes<Lanes>(best)};
  }

  __device__ void find_winners(Masks& winners) const {
    Keys keys;
    load_keys(keys);

    const auto [guess, best] = survey(keys);

    // The k-th best key, less its idle bits, is from `least` to `most`. `winners` marks the `reached` keys
    // that are `least` or more, and `sure` the `beyond` keys above `most`.
    const int idle_bits = idle_key_bits(params_.dtype);
    uint32_t least = 0;
    uint32_t most = best >> idle_bits;
    uint32_t probe = max(guess >> idle_bits, 1U);
    int reached = size_;
    int beyond = 0;
    Masks sure = {};
#pragma unroll
    for (int run = 0; run < Runs; ++run) winners[run] = inside_[run];
    for (;;) {
      const bool searching = reached > k_ && least < most;
      if (!__any_sync(kWholeWarp, searching)) break;
      Masks marked;
      int count = 0;
#pragma unroll
      for (int run = 0; run < Runs; ++run) {
        marked[run] = mark_at_least(keys[run], probe << idle_bits);
        count += __popc(marked[run]);
      }
      count = sum_of_lanes<Lanes>(count);
      if (searching && count >= k_) {
        least = probe;
        reached = count;
#pragma unroll
        for (int run = 0; run < Runs; ++run) winners[run] = marked[run];
      } else if (searching) {
        most = probe - 1;
        beyond = count;
#pragma unroll
        for (int run = 0; run < Runs; ++run) sure[run] = marked[run];
      }
      probe = most - ((most - least) / 2);
    }
    if (__any_sync(kWholeWarp, reached > k_)) drop_late_ties(winners, sure, k_ - beyond);
  }

  // Calls visit(run, numbering, earlier), where `earlier` counts the row's marks before this octet's run.
  template <class Visitor>
  __device__ static void number_runs(const Masks& marked, const Visitor& visit) {
    int earlier_runs = 0;
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const Numbering numbering(marked[run]);
      const int running = inclusive_sum<Lanes, kOctetLanes>(numbering.count());
      visit(run, numbering, earlier_runs + running - numbering.count());
      if (run + 1 < Runs) earlier_runs += from_lane(running, kWarpThreads - 1);
    }
  }

  __device__ static void drop_late_ties(Masks& winners, const Masks& sure, int ties) {
    Masks tied;
#pragma unroll
    for (int run = 0; run < Runs; ++run) tied[run] = winners[run] & ~sure[run];
    number_runs(tied, [&](int run, const Numbering& numbering, int earlier) {
      winners[run] = sure[run] | numbering.first(ties - earlier);
    });
  }

  // Calls visit(slot, position) for this lane's winners.
  template <class Visitor>
  __device__ static void for_each_in_order(const Masks& winners, const Visitor& visit) {
    number_runs(winners, [&](int run, const Numbering& numbering, int earlier) {
      numbering.for_each([&](int bit, int number) {
        visit(earlier + number, start_of(run) + lane_offset() + offset_of_bit(bit));
      });
    });
  }

  __device__ void answer_best_first(const Masks& winners, Ranked<uint32_t>* sorting_room,
                                    const TopKParams::Answers& answers) const {
    Ranked<uint32_t>* room = sorting_room + (threadIdx.x / Lanes * sorting_slots(params_));
    for_each_in_order(winners,
                      [&](int slot, int position) { room[slot] = Ranked<uint32_t>::of(0, position); });
    __syncwarp();
    const auto item = [&](int slot) {
      const uint32_t position = room[slot].position();
      return Ranked<uint32_t>::of(rank_key(scores_[position], params_.largest), position);
    };
    const unsigned row_lanes = bits_below(Lanes) << (lane_index() - team().member);
    list_best_first(
        room, k_, item, team(), [row_lanes] { __syncwarp(row_lanes); },
        [&](int rank, uint32_t position) { answers.set(rank, position); });
  }

  const TopKParams& params_;
  bool exists_;
  TopKParams::Row row_;
  RowScores scores_;
  int size_, k_;  // Of the window, and of the answer without its padding.
  Masks inside_;
};

template <int Lanes, int Runs, int Count>
__global__ void __launch_bounds__(kThreads) topk_short_rows(const __grid_constant__ TopKParams params) {
  extern __shared__ Ranked<uint32_t> sorting_room[];
  pdl_sync();
  ShortRow<Lanes, Runs, Count>(params, thread_index() / Lanes).select(sorting_room);
}

template <int Lanes, int Runs, int Count>
bool launch_if_row_fits(Gpu device, const TopKParams& params) {
  if (params.length > ShortRow<Lanes, Runs, Count>::kLongest) return false;
  constexpr int kRows = kThreads / Lanes;
  const int64_t sorted = params.best_first ? kRows * sorting_slots(params) : 0;
  launch_grid(device,
              {.blocks = divide_up(params.rows(), kRows),
               .threads = kThreads,
               .shared_bytes = sorted * sizeof(Ranked<uint32_t>),
               .pdl = true},
              topk_short_rows<Lanes, Runs, Count>, params);
  return true;
}

}  // namespace

void launch_short_rows_topk(Gpu device, const TopKParams& params) {
  static_assert(ShortRow<32, 4, 32>::kLongest == kLongestShortRow);
  const bool fits =
      launch_if_row_fits<8, 1, 4>(device, params) || launch_if_row_fits<8, 1, 16>(device, params) ||
      launch_if_row_fits<8, 1, 32>(device, params) || launch_if_row_fits<16, 1, 32>(device, params) ||
      launch_if_row_fits<32, 1, 32>(device, params) || launch_if_row_fits<32, 2, 32>(device, params) ||
      launch_if_row_fits<32, 4, 32>(device, params);
  if (!fits) throw_cuda_error(cudaErrorInvalidConfiguration, "hold so long a row in a warp");
}

}  // namespace backreel::detail::gpu::selection
