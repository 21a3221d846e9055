#pragma once

#include <cstdint>

#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/warp.cuh"
#include "cuda/topk/block_group.cuh"
#include "cuda/topk/compaction.cuh"
#include "cuda/topk/totals.h"

namespace backreel::detail::gpu::selection {

// The winners are the keys above `prefix` in their leading bits, and the first `ties` that equal it there.
// A search starts from {0, the bits of a key, k, the number of items}.
template <class Key>
struct alignas(16) Cut {
  Key prefix;
  int ignored_bits;
  uint32_t ties;
  uint32_t equal;  // How many there are in all.
};

// A block finds the k best of some items. It fixes the k-th best key a digit at a time, from histograms of
// all the items, and then lists the winners in one more pass. No distribution of keys can overflow anything.
//
// The object lives in shared memory, and the whole block calls each function. `Items` has size(), operator[],
// key(item) and kInFlight, the number of loads that a thread should issue at once. The earlier item wins a
// tie.
template <class Key, int Threads, int DigitBits>
class RadixSelect {
 public:
  // Before the first use.
  __device__ void reset() {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) own_bins(turn) = {};
  }

  // Narrows a cut, until only `idle_bits` are ignored: keys that agree in the others must be equal. Blocks
  // that share the items each bring their own. It starts with a barrier.
  template <class Items, class Blocks = LoneBlock>
  __device__ Cut<Key> find_cut(const Items& items, Cut<Key> cut, int idle_bits, Blocks&& blocks = {}) {
    __syncthreads();
    // Once every tie is a winner, the remaining digits cannot matter.
    while (cut.ignored_bits > idle_bits && cut.ties < cut.equal) {
      const int digit_bits = min(cut.ignored_bits, DigitBits);
      const int shift = cut.ignored_bits - digit_bits;
      // Bins count down from the best key that has the prefix.
      const Key last_bin = (Key{1} << digit_bits) - 1;
      const Key best = (cut.prefix << digit_bits) + last_bin;
      for_each_key(items, [&](Key key, bool exists) {
        const Key bin = best - (key >> shift);
        atomicAdd(histogram_ + (exists && bin <= last_bin ? bin : kBins), 1);
      });
      __syncthreads();
      blocks.add_up(histogram_, kBins);
      cut = cut_histogram(best, shift, cut.ties);
    }
    return cut;
  }

  struct Tally {
    uint32_t above, equal;
  };

  // How many of the items are above the cut's prefix, and how many equal it.
  template <class Items>
  __device__ Tally tally(const Items& items, const Cut<Key>& cut) {
    Tally own{};
    for_each_key(items, [&](Key key, bool exists) {
      own.above += exists && key >> cut.ignored_bits > cut.prefix;
      own.equal += exists && key >> cut.ignored_bits == cut.prefix;
    });
    const uint32_t above = sum_over_threads(own.above).all;
    __syncthreads();
    const uint32_t equal = sum_over_threads(own.equal).all;
    __syncthreads();
    return {above, equal};
  }

  // Calls list(slot, index, item) for each winner. Its slot is the number of winners before it, and all
  // items up to that slot have been read. It ends with a barrier.
  template <class Items, class List>
  __device__ void list_winners(const Items& items, const Cut<Key>& cut, const List& list) {
    // One scan serves both counts of a batch, as the halves of a word.
    constexpr uint32_t kTie = 1 << 16;
    static_assert(Threads * kListed < kTie);
    uint32_t listed = 0;
    uint32_t ties_left = cut.ties;
    const auto winners_among = [&](uint32_t counts) {
      return (counts % kTie) + min(counts / kTie, ties_left);
    };
    for (decltype(items.size()) start = 0; start < items.size(); start += Threads * kListed) {
      const auto first = start + static_cast<int>(threadIdx.x * kListed);
      const auto batch = load_batch<kListed, 1>(items, first);
      uint32_t reaching = 0;
      uint32_t tied = 0;
      if (batch.has(0)) {
#pragma unroll
        for (int i = 0; i < kListed; ++i) {
          const Key leading = items.key(batch.items[i]) >> cut.ignored_bits;
          if (batch.has(i) && leading >= cut.prefix) reaching |= 1 << i;
          if (leading == cut.prefix) tied |= 1 << i;
        }
      }
      tied &= reaching;
      const Totals totals = sum_over_threads(__popc(reaching & ~tied) + (__popc(tied) * kTie));
      uint32_t late_ties = tied;
      for (uint32_t number = totals.earlier / kTie; late_ties != 0 && number < ties_left; ++number) {
        late_ties &= late_ties - 1;
      }
      if (const uint32_t winners = reaching & ~late_ties) {
        uint32_t slot = listed + winners_among(totals.earlier);
#pragma unroll
        for (int i = 0; i < kListed; ++i) {
          if (has_bit(winners, i)) list(slot++, first + i, batch.items[i]);
        }
      }
      listed += winners_among(totals.all);
      ties_left -= min(totals.all / kTie, ties_left);
      __syncthreads();
    }
  }

  // A barrier must come before the next use of this object.
  __device__ Totals sum_over_threads(uint32_t own) {
    const uint32_t running = inclusive_sum(own);
    const Totals totals = sum_over_warps(running);
    return {totals.earlier + running - own, totals.all};
  }

 private:
  using Bins = Pack<uint32_t>;
  static constexpr int kWarps = Threads / kWarpThreads;
  static constexpr int kBins = 1 << DigitBits;
  static constexpr int kTurns = kBins / Bins::kCount / Threads;
  // Consecutive items that a thread lists at once. An odd number spreads them over the banks.
  static constexpr int kListed = 9;

  template <class Item, int Count, int Step>
  struct Batch {
    Item items[Count];
    int span;  // From the first item to the end of all, or enough.

    __device__ bool has(int i) const { return i * Step < span; }
  };

  template <int Count, int Step, class Items, class Index>
  __device__ static auto load_batch(const Items& items, Index first) {
    Batch<decltype(items[0]), Count, Step> batch{
        .span = static_cast<int>(min(items.size() - first, Index{Count * Step}))};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (batch.has(i)) batch.items[i] = items[first + (i * Step)];
    }
    return batch;
  }

  // Calls visit(key, exists), in no useful order, and with some keys that stand for no item.
  template <class Items, class Visitor>
  __device__ static void for_each_key(const Items& items, const Visitor& visit) {
#pragma unroll 1
    for (decltype(items.size()) first = threadIdx.x; first < items.size();
         first += Threads * Items::kInFlight) {
      const auto batch = load_batch<Items::kInFlight, Threads>(items, first);
#pragma unroll
      for (int i = 0; i < Items::kInFlight; ++i) visit(items.key(batch.items[i]), batch.has(i));
    }
  }

  // A warp has a consecutive share of the bins, over which its lanes take turns.
  __device__ static int first_own_bin(int turn) {
    return ((((warp_index() * kTurns) + turn) * kWarpThreads) + lane_index()) * Bins::kCount;
  }
  __device__ Bins& own_bins(int turn) { return *reinterpret_cast<Bins*>(histogram_ + first_own_bin(turn)); }
  __device__ static uint32_t sum_of(const Bins& bins) { return bins[0] + bins[1] + bins[2] + bins[3]; }

  // Of the values in their last lanes.
  __device__ Totals sum_over_warps(uint32_t warp_total) {
    if (lane_index() == kWarpThreads - 1) warp_totals_[warp_index()] = warp_total;
    __syncthreads();
    const uint32_t total = lane_index() < kWarps ? warp_totals_[lane_index()] : 0;
    return {sum_of_lanes(lane_index() < warp_index() ? total : 0), sum_of_lanes(total)};
  }

  // Finds the bin that holds the key of this rank: its warp, turn, lane and place. It leaves all bins empty.
  __device__ Cut<Key> cut_histogram(Key best, int shift, uint32_t rank) {
    Bins counts[kTurns];
    uint32_t turn_totals[kTurns];
    uint32_t warp_total = 0;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      counts[turn] = own_bins(turn);
      warp_total += turn_totals[turn] = sum_of_lanes(sum_of(counts[turn]));
    }
    reset();
    // From here on, how many keys are to be passed. It wraps around where the cut lies earlier.
    uint32_t to_pass = rank - 1 - sum_over_warps(warp_total).earlier;
    if (to_pass < warp_total) {
      int turn = 0;
      Bins bins = counts[0];
#pragma unroll
      for (int next = 1; next < kTurns; ++next) {
        if (turn == next - 1 && to_pass >= turn_totals[next - 1]) {
          to_pass -= turn_totals[next - 1];
          turn = next;
          bins = counts[next];
        }
      }
      to_pass -= inclusive_sum(sum_of(bins)) - sum_of(bins);
#pragma unroll
      for (int i = 0; i < Bins::kCount; ++i) {
        if (to_pass < bins[i]) cut_ = {best - first_own_bin(turn) - i, shift, to_pass + 1, bins[i]};
        to_pass -= bins[i];
      }
    }
    __syncthreads();
    return cut_;
  }

  // The last bin takes all other keys, which spares a branch. Nothing reads it.
  alignas(Bins) uint32_t histogram_[kBins + 1];
  uint32_t warp_totals_[kWarps];
  Cut<Key> cut_;
};

}  // namespace backreel::detail::gpu::selection
