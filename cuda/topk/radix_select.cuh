#pragma once

#include <cstdint>

#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/warp.cuh"
#include "cuda/topk/block_group.cuh"

namespace backreel::detail::gpu::topk {

// The top k are the keys whose leading bits are above `prefix`, and the first `ties` whose bits equal it. A
// radix select starts from {0, the bits of a key, k, the number of items}.
template <class Key>
struct alignas(16) Cutoff {
  Key prefix;
  int open_bits;  // The low bits that follow the prefix.
  uint32_t ties;
  uint32_t equal;  // How many keys have the prefix.
};

// Block-wide radix select. It fixes the k-th best key a digit at a time, from histograms of all the items,
// and then compacts the top k in one more pass. No distribution of keys can overflow a buffer.
//
// The object lives in shared memory, and the whole block calls each function. `Items` has size(), operator[],
// key(item) and kInFlight, the loads that a thread should issue at once. Those to compact also have
// kIsGlobal, and if so prefetch(index) and staging(), which is kStagingBytes of shared memory. The earlier
// item wins a tie.
template <class Key, int Threads, int DigitBits>
class RadixSelect {
 public:
  // Consecutive items per thread in compact(). An odd number avoids bank conflicts.
  static constexpr int kCompactItems = 9;
  static constexpr int kStagingBytes = Threads * kCompactItems * sizeof(uint16_t);

  // Before the first use.
  __device__ void reset() {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) own_bins(step) = {};
  }

  // Refines a cutoff until only `unused_bits` are open: keys that agree in the other bits must be equal. In a
  // block group, each block passes its own part of the items. Starts with a barrier.
  template <class Items, class Blocks = SingleBlock>
  __device__ Cutoff<Key> find_cutoff(const Items& items, Cutoff<Key> cutoff, int unused_bits,
                                     Blocks&& blocks = {}) {
    __syncthreads();
    // Once every tie is selected, the remaining digits cannot matter.
    while (cutoff.open_bits > unused_bits && cutoff.ties < cutoff.equal) {
      const int digit_bits = min(cutoff.open_bits, DigitBits);
      const int shift = cutoff.open_bits - digit_bits;
      // Bins count down from the best key that has the prefix.
      const Key last_bin = (Key{1} << digit_bits) - 1;
      const Key best = (cutoff.prefix << digit_bits) + last_bin;
      for_each_key(items, [&](Key key, bool exists) {
        const Key bin = best - (key >> shift);
        atomicAdd(histogram_ + (exists && bin <= last_bin ? bin : kBins), 1);
      });
      __syncthreads();
      blocks.all_reduce(histogram_, kBins);
      cutoff = scan_histogram(best, shift, cutoff.ties);
    }
    return cutoff;
  }

  struct Counts {
    uint32_t above, equal;
  };

  // How many of the items are above the cutoff's prefix, and how many equal it.
  template <class Items>
  __device__ Counts count_keys(const Items& items, const Cutoff<Key>& cutoff) {
    Counts own{};
    for_each_key(items, [&](Key key, bool exists) {
      own.above += exists && key >> cutoff.open_bits > cutoff.prefix;
      own.equal += exists && key >> cutoff.open_bits == cutoff.prefix;
    });
    const uint32_t above = block_scan(own.above).total;
    __syncthreads();
    const uint32_t equal = block_scan(own.equal).total;
    __syncthreads();
    return {above, equal};
  }

  // Calls emit(slot, index, item) for each selected item, and returns their number. Its slot is the number
  // selected before it. Items in shared memory have all been read up to that slot, so their compaction may be
  // in place. Ends with a barrier.
  template <class Items, class Emit>
  __device__ uint32_t compact(const Items& items, const Cutoff<Key>& cutoff, const Emit& emit) {
    // One scan counts both the keys above the prefix and the ties, packed in the halves of a word.
    constexpr uint32_t kTie = 1 << 16;
    static_assert(Threads * kCompactItems < kTie);
    uint32_t written = 0;
    uint32_t ties_left = cutoff.ties;
    const auto selected_among = [&](uint32_t counts) {
      return (counts % kTie) + min(counts / kTie, ties_left);
    };
    for (decltype(items.size()) start = 0; start < items.size(); start += Threads * kCompactItems) {
      const auto first = start + static_cast<int>(threadIdx.x * kCompactItems);
      const auto batch = load_batch<kCompactItems, 1>(items, first);
      // No loads are in flight across the barriers below.
      if constexpr (Items::kIsGlobal) items.prefetch(first + (2 * Threads * kCompactItems));
      uint32_t reaching = 0;
      uint32_t tied = 0;
      if (batch.has(0)) {
#pragma unroll
        for (int i = 0; i < kCompactItems; ++i) {
          const Key leading = items.key(batch.items[i]) >> cutoff.open_bits;
          if (batch.has(i) && leading >= cutoff.prefix) reaching |= 1 << i;
          if (leading == cutoff.prefix) tied |= 1 << i;
        }
      }
      tied &= reaching;
      const PrefixSum sum = block_scan(__popc(reaching & ~tied) + (__popc(tied) * kTie));
      uint32_t late_ties = tied;
      for (uint32_t number = sum.exclusive / kTie; late_ties != 0 && number < ties_left; ++number) {
        late_ties &= late_ties - 1;
      }
      uint32_t selected = reaching & ~late_ties;
      uint32_t slot = selected_among(sum.exclusive);
      if constexpr (Items::kIsGlobal) {
        // Neighbouring threads take neighbouring slots, so that their stores coalesce.
        uint16_t* offsets = items.staging();
        for (; selected != 0; selected &= selected - 1) {
          offsets[slot++] = (threadIdx.x * kCompactItems) + __ffs(selected) - 1;
        }
        __syncthreads();
#pragma unroll 2
        for (slot = threadIdx.x; slot < selected_among(sum.total); slot += Threads) {
          emit(written + slot, start + offsets[slot], items[start + offsets[slot]]);
        }
      } else {
        if (selected != 0) {
          slot += written;
#pragma unroll
          for (int i = 0; i < kCompactItems; ++i) {
            if (has_bit(selected, i)) emit(slot++, first + i, batch.items[i]);
          }
        }
        __syncthreads();
      }
      written += selected_among(sum.total);
      ties_left -= min(sum.total / kTie, ties_left);
    }
    if constexpr (Items::kIsGlobal) __syncthreads();
    return written;
  }

  // A barrier must come before the next use of this object.
  __device__ PrefixSum block_scan(uint32_t own) {
    const uint32_t running = inclusive_sum(own);
    const PrefixSum sum = scan_warp_totals(running);
    return {sum.exclusive + running - own, sum.total};
  }

 private:
  using Bins = Pack<uint32_t>;
  static constexpr int kWarps = Threads / kWarpThreads;
  static constexpr int kBins = 1 << DigitBits;
  static constexpr int kSteps = kBins / Bins::kCount / Threads;

  template <class Item, int Count, int Step>
  struct Batch {
    Item items[Count];
    int span;  // How many items remain from the first, capped at the batch's extent.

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

  // Calls visit(key, exists) in any order. `exists` is false for padding.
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

  // Each warp owns consecutive bins, striped over its lanes in packs.
  __device__ static int first_own_bin(int step) {
    return ((((warp_index() * kSteps) + step) * kWarpThreads) + lane_index()) * Bins::kCount;
  }
  __device__ Bins& own_bins(int step) { return *reinterpret_cast<Bins*>(histogram_ + first_own_bin(step)); }
  __device__ static uint32_t sum_of(const Bins& bins) { return bins[0] + bins[1] + bins[2] + bins[3]; }

  // Each warp's total is taken from its last lane.
  __device__ PrefixSum scan_warp_totals(uint32_t warp_total) {
    if (lane_index() == kWarpThreads - 1) warp_totals_[warp_index()] = warp_total;
    __syncthreads();
    const uint32_t total = lane_index() < kWarps ? warp_totals_[lane_index()] : 0;
    return {warp_sum(lane_index() < warp_index() ? total : 0), warp_sum(total)};
  }

  // Finds the bin that holds the key of this rank, by warp, step, lane and element. Clears the histogram.
  __device__ Cutoff<Key> scan_histogram(Key best, int shift, uint32_t rank) {
    Bins counts[kSteps];
    uint32_t step_totals[kSteps];
    uint32_t warp_total = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      counts[step] = own_bins(step);
      warp_total += step_totals[step] = warp_sum(sum_of(counts[step]));
    }
    reset();
    // Keys still to skip. It wraps around in threads whose bins lie past the cutoff.
    uint32_t to_skip = rank - 1 - scan_warp_totals(warp_total).exclusive;
    if (to_skip < warp_total) {
      int step = 0;
      Bins bins = counts[0];
#pragma unroll
      for (int next = 1; next < kSteps; ++next) {
        if (step == next - 1 && to_skip >= step_totals[next - 1]) {
          to_skip -= step_totals[next - 1];
          step = next;
          bins = counts[next];
        }
      }
      to_skip -= inclusive_sum(sum_of(bins)) - sum_of(bins);
#pragma unroll
      for (int i = 0; i < Bins::kCount; ++i) {
        if (to_skip < bins[i]) cutoff_ = {best - first_own_bin(step) - i, shift, to_skip + 1, bins[i]};
        to_skip -= bins[i];
      }
    }
    __syncthreads();
    return cutoff_;
  }

  // The extra bin takes the keys without the prefix, which saves a branch. Nothing reads it.
  alignas(Bins) uint32_t histogram_[kBins + 1];
  uint32_t warp_totals_[kWarps];
  Cutoff<Key> cutoff_;
};

}  // namespace backreel::detail::gpu::topk
