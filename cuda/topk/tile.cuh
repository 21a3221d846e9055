#pragma once

#include "core/kernels/convert.h"
#include "cuda/primitives/alignment.h"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/ptx.cuh"
#include "cuda/primitives/warp.cuh"
#include "cuda/topk/long_rows_plan.h"
#include "cuda/topk/threshold.h"

// A warp's scores on their way through shared memory. They arrive in the order that suits global memory, and
// each lane then takes a run: 32 consecutive scores of one of `Width` rows, named by the bits of a mask.
namespace backreel::detail::gpu::selection {

// Fills a tile with elements of the unsigned type `Bits`. The rows stay interleaved, as in global memory.
// Tiles at a window's ends, and those with gaps in memory, are rare: their code stays out of the caller's
// loop.
template <class Bits, int Width>
class TileCopies {
 public:
  static constexpr int kElements = LongRowsPlan::kRunScores * kWarpThreads;
  static constexpr int kPack = Pack<Bits>::kCount;

  // In bytes. A gap after the runs at the same positions spreads the lanes over the banks.
  __device__ static constexpr uint32_t place(uint32_t element) {
    return (element * sizeof(Bits)) + (element / (LongRowsPlan::kRunScores * Width) * kPackBytes);
  }

  // From an aligned source without gaps.
  __device__ static void whole(uint32_t tile, const Bits* source) {
    const int own = lane_index() * kPack;
    source += own;
    // Hides how the address was made, or the compiler would make each turn's from the start.
    asm("" : "+l"(source));
#pragma unroll
    for (int turn = 0; turn < kElements; turn += kWarpThreads * kPack) {
      ptx::cp_async(tile + place(own) + place(turn), source + turn);
    }
  }

  // The same for the elements from `begin` up to `end`.
  __device__ __noinline__ static void part(uint32_t tile, const Bits* source, int begin, int end) {
#pragma unroll 1
    for (int element = lane_index() * kPack; element + kPack <= end; element += kWarpThreads * kPack) {
      if (element >= begin) ptx::cp_async(tile + place(element), source + element);
    }
    // What is left is part of a pack at either end.
    const int head_end = min((begin + kPack - 1) & -kPack, end);
    const int tail_begin = max(end & -kPack, head_end);
    const bool takes_head = lane_index() < kPack;
    const int element = takes_head ? begin + lane_index() : tail_begin + lane_index() - kPack;
    copy_singly<1>([&](int /*i*/) {
      return Single{tile + place(element), source + element, element < (takes_head ? head_end : end)};
    });
  }

  // Of `rows` rows whose positions are `stride` apart, the positions from `begin` up to `end`.
  __device__ __noinline__ static void scattered(uint32_t tile, const Bits* source, int64_t stride, int rows,
                                                int begin, int end) {
    constexpr int kInFlight = 8;
    constexpr int kStep = kWarpThreads / Width;
    if (lane_index() % Width >= rows) return;
    source += (lane_index() / Width * stride) + (lane_index() % Width);
#pragma unroll 1
    for (int first = lane_index(); first < end * Width; first += kInFlight * kWarpThreads) {
      copy_singly<kInFlight>([&](int i) {
        const int position = (first / Width) + (i * kStep);
        return Single{tile + place(first) + place(i * kWarpThreads), source + (i * kStep * stride),
                      position >= begin && position < end};
      });
      source += kInFlight * kStep * stride;
    }
  }

 private:
  struct Single {
    uint32_t destination;
    const Bits* source;
    bool is_wanted;
  };

  // Copies element(0) to element(Count - 1). Two bytes are too few for an asynchronous copy.
  template <int Count, class Element>
  __device__ static void copy_singly(const Element& element) {
    Bits loaded[Count] = {};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Single single = element(i);
      if (!single.is_wanted) continue;
      if constexpr (sizeof(Bits) == 4) {
        ptx::cp_async_small<4>(single.destination, single.source);
      } else {
        loaded[i] = __ldca(single.source);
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

// The scores of a bundle in global memory.
template <class T>
struct BundleScores {
  const T* first;  // Position 0 of the first row.
  int64_t stride;
  int rows;
};

template <class T, int Width>
class Tile {
 public:
  static constexpr int kRun = LongRowsPlan::kRunScores;
  static constexpr int kPositions = kRun * kWarpThreads / Width;

  // `room` is for the whole block.
  __device__ Tile(std::byte* room, const BundleScores<T>& scores)
      : room_(room + (warp_index() * LongRowsPlan::tile_bytes(Width, sizeof(T)))), scores_(scores) {}

  // Where this lane's run starts in the tile.
  __device__ static int own_offset() { return lane_index() / Width * kRun; }

  // How far before this position a tile should start, to start on a cache line.
  __device__ int skew(int64_t position) const {
    const auto address = reinterpret_cast<uintptr_t>(scores_.first + (position * Width));
    return is_dense() ? static_cast<int>(address % kCacheLineBytes / (Width * sizeof(T))) : 0;
  }

  // Starts to fill the tile from position `start` on, but reads only the offsets from `begin` up to `end`.
  __device__ void request(int64_t start, int begin, int end) const {
    const uint32_t tile = ptx::shared_address(room_);
    const auto* first = reinterpret_cast<const Bits*>(scores_.first);
    __syncwarp();
    if (is_dense() && begin <= 0 && end >= kPositions) return Copies::whole(tile, first + (start * Width));
    begin = max(begin, 0);
    end = min(end, kPositions);
    if (end <= 0) return;
    if (is_dense()) return Copies::part(tile, first + (start * Width), begin * Width, end * Width);
    Copies::scattered(tile, first + (start * scores_.stride), scores_.stride, scores_.rows, begin, end);
  }

  // Readies a later request for a whole tile.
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
  __device__ uint32_t passes(const Bar& bar) const {
    std::array<float, kRun> scores;
    if constexpr (Width == 1) {
#pragma unroll
      for (int first = 0; first < kRun; first += Copies::kPack) {
        const auto words = *reinterpret_cast<const Pack<uint32_t>*>(own_run() + first);
#pragma unroll
        for (int i = 0; i < Copies::kPack; ++i) {
          scores[first + i] =
              widen(bits_as<T>(static_cast<Bits>(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8))));
        }
      }
    } else {
#pragma unroll
      for (int bit = 0; bit < kRun; ++bit) scores[bit] = score(bit);
    }
    return bar.passes(scores);
  }

  __device__ float score(int bit) const { return widen(own_run()[bit * Width]); }

 private:
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  using Copies = TileCopies<Bits, Width>;

  __device__ const T* own_run() const {
    return reinterpret_cast<const T*>(room_ + Copies::place((own_offset() * Width) + (lane_index() % Width)));
  }

  // Whether the bundle fills its part of memory, so that it can move in packs.
  __device__ bool is_dense() const {
    return scores_.stride == Width && (Width == 1 || is_aligned(scores_.first, Width * sizeof(T)));
  }

  std::byte* room_;
  BundleScores<T> scores_;
};

}  // namespace backreel::detail::gpu::selection
