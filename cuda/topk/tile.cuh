#pragma once

#include "core/kernels/convert.h"
#include "cuda/primitives/alignment.h"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/ptx.cuh"
#include "cuda/primitives/warp.cuh"
#include "cuda/topk/long_rows_plan.h"
#include "cuda/topk/threshold.h"

// A warp stages a tile of scores in shared memory with coalesced copies. Each lane then takes 32 consecutive
// scores of one of `Width` rows, one for each bit of a mask.
namespace backreel::detail::gpu::topk {

// Fills a tile with elements of the unsigned type `Bits`. The rows stay interleaved, as in global memory.
// Partial and strided tiles are rare, so their code is not inlined into the caller's loop.
template <class Bits, int Width>
class TileCopies {
 public:
  static constexpr int kElements = LongRowsPlan::kItemsPerThread * kWarpThreads;
  static constexpr int kPack = Pack<Bits>::kCount;

  // Against bank conflicts, each 32 positions permute the packs of their lines differently. Padding would
  // shift the lines instead, and cp.async would then fetch half the sectors from L2 twice.
  __device__ static constexpr uint32_t offset_of(uint32_t element) {
    constexpr uint32_t kSpan =
        std::max<uint32_t>(LongRowsPlan::kItemsPerThread * Width, kCacheLineBytes / sizeof(Bits));
    return (element * sizeof(Bits)) ^ (element / kSpan * kPackBytes % kCacheLineBytes);
  }

  // The offset of the sum of two elements that share no bit. Most of a constant `step` becomes an immediate.
  __device__ static constexpr uint32_t advance(uint32_t offset, uint32_t step) {
    constexpr uint32_t kPermuted = kCacheLineBytes - kPackBytes;
    return (offset ^ (step & kPermuted)) + (step & ~kPermuted);
  }

  // From an aligned, contiguous source.
  __device__ static void full(uint32_t tile, const Bits* source) {
    const int own = lane_index() * kPack;
    source += own;
    // Makes the address opaque, or the compiler would recompute it for every step.
    asm("" : "+l"(source));
#pragma unroll
    for (int step = 0; step < kElements; step += kWarpThreads * kPack) {
      ptx::cp_async(tile + advance(offset_of(own), offset_of(step)), source + step);
    }
  }

  // The same for the elements from `begin` up to `end`.
  __device__ __noinline__ static void partial(uint32_t tile, const Bits* source, int begin, int end) {
#pragma unroll 1
    for (int element = lane_index() * kPack; element + kPack <= end; element += kWarpThreads * kPack) {
      if (element >= begin) ptx::cp_async(tile + offset_of(element), source + element);
    }
    // A partial pack may remain at either end.
    const int head_end = min((begin + kPack - 1) & -kPack, end);
    const int tail_begin = max(end & -kPack, head_end);
    const bool takes_head = lane_index() < kPack;
    const int element = takes_head ? begin + lane_index() : tail_begin + lane_index() - kPack;
    copy_scalars<1>([&](int /*i*/) {
      return Scalar{tile + offset_of(element), source + element, element < (takes_head ? head_end : end)};
    });
  }

  // The first `count` positions of `rows` rows whose positions are `stride` apart.
  __device__ __noinline__ static void strided(uint32_t tile, const Bits* source, int64_t stride, int rows,
                                              int count) {
    constexpr int kInFlight = 32 / sizeof(Bits);
    constexpr int kStep = kWarpThreads / Width;
    if (lane_index() % Width >= rows) return;
    source += lane_index() % Width;
    const Bits* next = source + (lane_index() / Width * stride);
#pragma unroll 1
    for (int first = lane_index(); first < count * Width; first += kInFlight * kWarpThreads) {
      copy_scalars<kInFlight>([&](int i) {
        const uint32_t destination = tile + advance(offset_of(first), offset_of(i * kWarpThreads));
        const int position = (first / Width) + (i * kStep);
        if (sizeof(Bits) == 4) return Scalar{destination, next + (i * kStep * stride), position < count};
        // ptxas keeps only two predicated loads in flight, so these repeat the last position instead.
        return Scalar{destination, source + (static_cast<uint32_t>(min(position, count - 1)) * stride), true};
      });
      next += kInFlight * kStep * stride;
    }
  }

 private:
  struct Scalar {
    uint32_t destination;
    const Bits* source;
    bool is_wanted;
  };

  // Copies element(0) to element(Count - 1). cp.async has no 2-byte form.
  template <int Count, class Element>
  __device__ static void copy_scalars(const Element& element) {
    Bits loaded[Count] = {};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Scalar scalar = element(i);
      if (!scalar.is_wanted) continue;
      if constexpr (sizeof(Bits) == 4) {
        ptx::cp_async_small<4>(scalar.destination, scalar.source);
      } else {
        loaded[i] = __ldca(scalar.source);
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (sizeof(Bits) == 2 && element(i).is_wanted) {
        *static_cast<Bits*>(__cvta_shared_to_generic(element(i).destination)) = loaded[i];
      }
    }
  }
};

// The scores of a row set in global memory.
template <class T>
struct RowSetScores {
  const T* first;  // Position 0 of the first row.
  int64_t stride;
  int rows;
};

template <class T, int Width>
class Tile {
 public:
  static constexpr int kItems = LongRowsPlan::kItemsPerThread;
  static constexpr int kPositions = kItems * kWarpThreads / Width;

  // `buffer` holds the tiles of the whole block.
  __device__ Tile(std::byte* buffer, const RowSetScores<T>& scores)
      : buffer_(buffer + (warp_index() * LongRowsPlan::tile_bytes(sizeof(T)))), scores_(scores) {}

  // Where this lane's scores start in the tile.
  __device__ static int own_offset() { return lane_index() / Width * kItems; }

  // How far before this position a tile should start, to start on a cache line.
  __device__ int misalignment(int64_t position) const {
    const auto address = reinterpret_cast<uintptr_t>(scores_.first + (position * Width));
    return is_dense() ? static_cast<int>(address % kCacheLineBytes / (Width * sizeof(T))) : 0;
  }

  // Starts to fill the tile from position `start` on, but reads only the offsets from `begin` up to `end`.
  // Only misalignment makes `begin` positive.
  __device__ void load_async(int64_t start, int begin, int end) const {
    const uint32_t tile = ptx::shared_address(buffer_);
    const auto* first = reinterpret_cast<const Bits*>(scores_.first);
    __syncwarp();
    if (is_dense() && begin <= 0 && end >= kPositions) return Copies::full(tile, first + (start * Width));
    begin = max(begin, 0);
    end = min(end, kPositions);
    if (end <= 0) return;
    if (is_dense()) return Copies::partial(tile, first + (start * Width), begin * Width, end * Width);
    Copies::strided(tile, first + (start * scores_.stride), scores_.stride, scores_.rows, end);
  }

  // Prefetches a full tile into L2.
  __device__ void prefetch(int64_t start) const {
    const int element = lane_index() * (kCacheLineBytes / sizeof(T));
    if (is_dense() && element < Copies::kElements) {
      ptx::prefetch_l2(scores_.first + (start * Width) + element);
    }
  }

  __device__ static void wait() {
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    __syncwarp();
  }

  // Bits for scores that were not read are undefined.
  __device__ uint32_t passes(const Threshold& threshold) const {
    std::array<float, kItems> scores;
    if constexpr (Width == 1) {
#pragma unroll
      for (int first = 0; first < kItems; first += Copies::kPack) {
        const auto words = *reinterpret_cast<const Pack<uint32_t>*>(own_item(first));
#pragma unroll
        for (int i = 0; i < Copies::kPack; ++i) {
          scores[first + i] =
              widen(bits_as<T>(static_cast<Bits>(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8))));
        }
      }
    } else {
#pragma unroll
      for (int bit = 0; bit < kItems; ++bit) scores[bit] = score(bit);
    }
    return threshold.passes(scores);
  }

  __device__ float score(int bit) const { return widen(*own_item(bit)); }

 private:
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  using Copies = TileCopies<Bits, Width>;

  __device__ const T* own_item(int i) const {
    const uint32_t first = Copies::offset_of((own_offset() * Width) + (lane_index() % Width));
    return reinterpret_cast<const T*>(buffer_ + Copies::advance(first, i * Width * sizeof(T)));
  }

  // Whether the row set is contiguous and aligned, so that its copies can be vectorized.
  __device__ bool is_dense() const {
    return scores_.stride == Width && (Width == 1 || is_aligned(scores_.first, Width * sizeof(T)));
  }

  std::byte* buffer_;
  RowSetScores<T> scores_;
};

}  // namespace backreel::detail::gpu::topk
