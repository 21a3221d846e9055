#include "kernel_choice.h"
#include "launch.cuh"
#include "topk_kernel.h"
#include "visit_dtype.h"
#include "warp.cuh"

// A radix select with one block to a row. It fixes the k-th best key a digit at a time, from histograms of
// the whole window, and then lists the winners in one more pass. No buffer holds candidates, so no
// distribution of scores can overflow one.
namespace backreel::detail {
namespace {

using namespace gpu;

// The winners are the keys above `prefix` in their leading bits, and the first `ties` that equal it there.
template <class Key>
struct Cut {
  Key prefix;
  int ignored_bits;
  uint32_t ties;
  uint32_t equal;  // How many there are in all.
};

template <class T, int Threads, int DigitBits>
class RowSelector {
 public:
  using Key = RankKey<T>;
  static constexpr int kBins = 1 << DigitBits;
  static constexpr int kWarps = Threads / kWarpThreads;

  struct Shared {
    uint32_t histogram[kBins];
    uint32_t warp_totals[kWarps];
    Cut<Key> cut;
  };

  __device__ RowSelector(const TopKKernel& kernel, int64_t row, Shared& shared)
      : window_(kernel.window(row)),
        scores_(static_cast<const T*>(kernel.scores) + kernel.first_score(row)),
        stride_(kernel.inner),
        largest_(kernel.largest),
        answers_(kernel.answers(row)),
        shared_(shared) {}

  __device__ void select(int64_t k, bool best_first) const {
    if (window_.size() > k) {
      list_winners(find_cut(static_cast<uint32_t>(k)));
    } else {
      for (int64_t slot = threadIdx.x; slot < k; slot += Threads) {
        answers_.set(slot, slot < window_.size() ? window_.begin + slot : -1);
      }
    }
    if (best_first) sort_answers(std::min(k, window_.size()));
  }

 private:
  static constexpr int kKeyBits = 8 * sizeof(T);
  // Loads that a thread has in flight.
  static constexpr int kBatch = 8;

  __device__ Key key_at(int64_t position) const { return rank_key(scores_[position * stride_], largest_); }

  // Of each Threads * kBatch positions a warp takes a consecutive share, 32 at a time. Calls
  // visit(first, count, keys), where this thread has `count` keys, for positions first + 32 * i.
  template <class Visitor>
  __device__ void for_each_batch(const Visitor& visit) const {
    for (int64_t start = window_.begin; start < window_.end; start += Threads * kBatch) {
      const int64_t first = start + (warp_index() * kWarpThreads * kBatch) + lane_index();
      const auto count =
          static_cast<int>(std::min<int64_t>(divide_up(window_.end - first, kWarpThreads), kBatch));
      Key keys[kBatch];
      if (count == kBatch && stride_ == 1) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) keys[i] = rank_key(scores_[first + (i * kWarpThreads)], largest_);
      } else {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) keys[i] = i < count ? key_at(first + (i * kWarpThreads)) : 0;
      }
      visit(first, count, keys);
    }
  }

  struct Totals {
    uint32_t earlier_warps, all;
  };

  __device__ Totals sum_over_warps(uint32_t warp_total) const {
    __syncthreads();
    if (lane_index() == 0) shared_.warp_totals[warp_index()] = warp_total;
    __syncthreads();
    const uint32_t running = inclusive_sum(lane_index() < kWarps ? shared_.warp_totals[lane_index()] : 0);
    return {from_lane(running, warp_index()) - warp_total, from_lane(running, kWarps - 1)};
  }

  __device__ Cut<Key> find_cut(uint32_t k) const {
    Cut<Key> cut{0, kKeyBits, k, static_cast<uint32_t>(window_.size())};
    // Once every tie is a winner, the remaining digits cannot matter.
    while (cut.ignored_bits > 0 && cut.ties < cut.equal) {
      const int digit_bits = min(cut.ignored_bits, DigitBits);
      const int shift = cut.ignored_bits - digit_bits;
      const Key first_bin = cut.prefix << digit_bits;
      for (int bin = threadIdx.x; bin < kBins; bin += Threads) shared_.histogram[bin] = 0;
      __syncthreads();
      for_each_batch([&](int64_t /*first*/, int count, const Key(&keys)[kBatch]) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const Key bin = (keys[i] >> shift) - first_bin;
          if (i < count && bin < (Key{1} << digit_bits)) atomicAdd(&shared_.histogram[bin], 1);
        }
      });
      __syncthreads();
      cut = cut_histogram(first_bin, shift, cut.ties);
    }
    return cut;
  }

  // Finds the bin that holds the key of this rank. Lower threads take higher bins.
  __device__ Cut<Key> cut_histogram(Key first_bin, int shift, uint32_t rank) const {
    constexpr int kShare = kBins / Threads;
    const int highest = kBins - 1 - (threadIdx.x * kShare);
    uint32_t own = 0;
    for (int i = 0; i < kShare; ++i) own += shared_.histogram[highest - i];
    const uint32_t running = inclusive_sum(own);
    uint32_t above = sum_over_warps(from_lane(running, kWarpThreads - 1)).earlier_warps + running - own;
    for (int i = 0; i < kShare; ++i) {
      const uint32_t count = shared_.histogram[highest - i];
      if (above < rank && rank <= above + count) {
        shared_.cut = {first_bin + highest - i, shift, rank - above, count};
      }
      above += count;
    }
    __syncthreads();
    return shared_.cut;
  }

  // A winner's slot is the number of winners before it, which ballots count.
  __device__ void list_winners(const Cut<Key>& cut) const {
    // One scan serves both counts of a batch, as the halves of a word.
    static_assert(Threads * kBatch < (1 << 16));
    const auto tally = [](unsigned above, unsigned equal) -> uint32_t {
      return (__popc(above) << 16) + __popc(equal);
    };
    const unsigned lower_lanes = (1U << lane_index()) - 1;
    uint32_t total_above = 0;
    uint32_t total_equal = 0;
    for_each_batch([&](int64_t first, int count, const Key(&keys)[kBatch]) {
      uint32_t before[kBatch];
      uint32_t warp_total = 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Key leading = keys[i] >> cut.ignored_bits;
        const unsigned above = __ballot_sync(kWholeWarp, i < count && leading > cut.prefix);
        const unsigned equal = __ballot_sync(kWholeWarp, i < count && leading == cut.prefix);
        before[i] = warp_total + tally(above & lower_lanes, equal & lower_lanes);
        warp_total += tally(above, equal);
      }
      const Totals totals = sum_over_warps(warp_total);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Key leading = keys[i] >> cut.ignored_bits;
        if (i >= count || leading < cut.prefix) continue;
        const uint32_t above = total_above + ((totals.earlier_warps + before[i]) >> 16);
        const uint32_t equal = total_equal + ((totals.earlier_warps + before[i]) & 0xffff);
        if (leading > cut.prefix || equal < cut.ties) {
          answers_.set(above + min(equal, cut.ties), first + (i * kWarpThreads));
        }
      }
      total_above += totals.all >> 16;
      total_equal += totals.all & 0xffff;
    });
  }

  // A bitonic network in which every exchange moves the better answer down. Slots past the end then act as
  // worst of all, so the count need not be a power of two.
  __device__ void sort_answers(int64_t count) const {
    for (int64_t span = 2; span < 2 * count; span *= 2) {
      for (int64_t half = span / 2; half > 0; half /= 2) {
        __syncthreads();
        for (int64_t pair = threadIdx.x;; pair += Threads) {
          const int64_t low = (2 * pair) - (pair & (half - 1));
          if (low >= count) break;
          const int64_t high = low ^ (half == span / 2 ? span - 1 : half);
          if (high < count) order_slots(low, high);
        }
      }
    }
  }

  __device__ void order_slots(int64_t low, int64_t high) const {
    const int64_t a = answers_.get(low);
    const int64_t b = answers_.get(high);
    if (key_at(a) != key_at(b) ? key_at(a) > key_at(b) : a < b) return;
    answers_.set(low, b);
    answers_.set(high, a);
  }

  Range window_;
  const T* scores_;
  int64_t stride_;
  bool largest_;
  TopKKernel::Answers answers_;
  Shared& shared_;
};

template <class T, int Threads, int DigitBits>
__global__ void __launch_bounds__(Threads, 1024 / Threads) select_rows(const TopKKernel kernel) {
  using Selector = RowSelector<T, Threads, DigitBits>;
  __shared__ typename Selector::Shared shared;
  for (int64_t row = blockIdx.x; row < kernel.rows(); row += gridDim.x) {
    Selector(kernel, row, shared).select(kernel.k, kernel.best_first);
  }
}

}  // namespace

void TopKKernel::run(Gpu device) const {
  // Wide digits save a pass, but a short row does not repay clearing and scanning their histogram.
  const bool wide = takes_tuned_kernel(length > 4096);
  const int64_t blocks = std::min(rows(), kMaxBlocks);
  visit_float(dtype, [&]<class T>() {
    if (wide) return launch_grid(device, {blocks, 512}, select_rows<T, 512, 11>, *this);
    launch_grid(device, {blocks, 64}, select_rows<T, 64, 8>, *this);
  });
}

}  // namespace backreel::detail
