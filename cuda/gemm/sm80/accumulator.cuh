#pragma once

#include "core/kernels/convert.h"
#include "cuda/gemm/promotion.cuh"
#include "cuda/gemm/sm80/multistage.cuh"

// The two ways in which a warp of the portable kernel sums its quarter of a tile.
namespace backreel::detail::gpu::portable {

constexpr int kWarpTile = kTile / 2;
constexpr int kSumsPerThread = kWarpTile * kWarpTile / kWarpThreads;

__device__ inline int warp_first_row() { return warp_index() / 2 * kWarpTile; }
__device__ inline int warp_first_column() { return warp_index() % 2 * kWarpTile; }

// A warp's results on their way out. The padding spreads a column over the banks.
template <class Out>
using Staged = Out[kWarpTile][kWarpTile + 8];

// On tensor cores, as 16x8 blocks in mma's layout. f32 is rounded to TF32.
template <class T>
struct TensorCoreSums {
  using Element = T;
  static constexpr int kLongestRun = kStepsInTensorCoreRun * kStepDepth<T>;

  float values[kSumsPerThread] = {};

  // Shared memory is read one slice ahead.
  template <class Ring>
  __device__ void add_steps(Ring& ring) {
    Slice slices[2];
    slices[0].load(ring, 0);
    while (ring.has_step()) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice == kSlices - 1) ring.advance();
        slices[(slice + 1) % 2].load(ring, (slice + 1) % kSlices);
        if (slice == 0) ring.refill();
        add(slices[slice % 2]);
      }
    }
  }

  template <class Ring, class Out>
  __device__ void write_to(Staged<Out>& staged) const {
#pragma unroll
    for (int row = 0; row < kWarpTile; row += 8) {
#pragma unroll
      for (int column = 0; column < kWarpTile; column += 8) {
        const float* pair = &values[block_start(row / 16, column / 8) + (row % 16 / 4)];
        Out* place = &staged[row + (lane_index() / 4)][column + (lane_index() % 4 * 2)];
        *reinterpret_cast<Pack<Out, 2>*>(place) = {convert<Out>(pair[0]), convert<Out>(pair[1])};
      }
    }
  }

 private:
  static constexpr int kFragmentSide = 16;
  static constexpr int kFragments = kWarpTile / kFragmentSide;
  static constexpr int kQuarterDepth = kPackBytes / sizeof(T);
  static constexpr int kSlices = kStepDepth<T> / (2 * kQuarterDepth);

  // What a warp multiplies for one mma's worth of the depth.
  struct Slice {
    ptx::Fragment a[kFragments], b[kFragments];

    template <class Ring>
    __device__ void load(const Ring& ring, int slice) {
      const int along = slice * 2 * kQuarterDepth;
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        a[i] = fragment<true>(ring.a, ring.stage(), warp_first_row() + (i * kFragmentSide), along);
        b[i] = fragment<false>(ring.b, ring.stage(), warp_first_column() + (i * kFragmentSide), along);
      }
    }
  };

  // Its quarters go across first, as mma wants of a, or along the depth first, as it wants of b.
  template <bool AcrossFirst, class Operand>
  static __device__ ptx::Fragment fragment(const Operand& operand, int stage, int across, int along) {
    const auto in_quarter = [&](int quarter, int further_across, int further_along) {
      return operand.at(stage, across + (8 * (AcrossFirst ? quarter % 2 : quarter / 2)) + further_across,
                        along + (kQuarterDepth * (AcrossFirst ? quarter / 2 : quarter % 2)) + further_along);
    };
    const int lane = lane_index();
    ptx::Fragment result;
    if constexpr (Operand::kDepthIsAdjacent) {
      result = ptx::ldmatrix<false>(ptx::shared_address(in_quarter(lane / 8, lane % 8, 0)));
    } else if constexpr (sizeof(T) == 2) {
      result = ptx::ldmatrix<true>(ptx::shared_address(in_quarter(lane / 8, 0, lane % 8)));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) result.quarters[i] = __float_as_uint(*in_quarter(i, lane / 4, lane % 4));
    }
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (uint32_t& quarter : result.quarters) quarter = ptx::round_to_tf32(__uint_as_float(quarter));
    }
    return result;
  }

  static __device__ constexpr int block_start(int down, int across) {
    return ((down * 2 * kFragments) + across) * 4;
  }

  __device__ void add(const Slice& slice) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kFragments; ++j) {
        const uint32_t* halves = &slice.b[j / 2].quarters[j % 2 * 2];
        ptx::mma_sync<T>(&values[block_start(i, j)], slice.a[i], halves[0], halves[1]);
      }
    }
  }
};

// In full f32, with fused multiply-adds. A thread has 16 rows by 8 columns.
struct F32Sums {
  using Element = float;
  // One long chain in f32 stops growing after 2^24 like terms, and loses accuracy well before.
  static constexpr int kLongestRun = 1024;

  float values[kSumsPerThread] = {};

  template <class Ring>
  __device__ void add_steps(Ring& ring) {
    for (; ring.has_step(); ring.advance()) {
      ring.refill();
      // Unrolled any further, the loop would not fit the instruction cache.
#pragma unroll 4
      for (int along = 0; along < kStepDepth<float>; along += kSliceDepth) {
        Share<kRows, decltype(ring.a)> a;
        Share<kColumns, decltype(ring.b)> b;
        a.load(ring.a, ring.stage(), warp_first_row(), lane_index() / kLanesAcross, along);
        b.load(ring.b, ring.stage(), warp_first_column(), lane_index() % kLanesAcross, along);
#pragma unroll
        for (int k = 0; k < kSliceDepth; ++k) {
#pragma unroll
          for (int i = 0; i < kSumsPerThread; ++i) {
            values[i] = fma(a.by_depth[k][i / kColumns], b.by_depth[k][i % kColumns], values[i]);
          }
        }
      }
    }
  }

  template <class Ring>
  __device__ void write_to(Staged<float>& staged) const {
#pragma unroll
    for (int i = 0; i < kSumsPerThread; ++i) {
      const int row = Share<kRows, decltype(Ring::a)>::place(lane_index() / kLanesAcross, i / kColumns);
      const int column = Share<kColumns, decltype(Ring::b)>::place(lane_index() % kLanesAcross, i % kColumns);
      staged[row][column] = values[i];
    }
  }

 private:
  static constexpr int kRows = 16;
  static constexpr int kColumns = kSumsPerThread / kRows;
  static constexpr int kLanesAcross = kWarpTile / kColumns;
  static constexpr int kSliceDepth = 2;

  // A thread's rows of a, or columns of b. They are dealt out in whichever way lets it load several at once.
  template <int Count, class Operand>
  struct Share {
    float by_depth[kSliceDepth][Count];

    static __device__ int place(int owner, int i) {
      constexpr int kRun = Operand::kDepthIsAdjacent ? 1 : Pack<float>::kCount;
      return (((i / kRun * (kWarpTile / Count)) + owner) * kRun) + (i % kRun);
    }

    __device__ void load(const Operand& operand, int stage, int first, int owner, int along) {
      using Loaded = std::conditional_t<Operand::kDepthIsAdjacent, Pack<float, kSliceDepth>, Pack<float>>;
      constexpr int kDeep = Operand::kDepthIsAdjacent ? Loaded::kCount : 1;
      constexpr int kWide = Loaded::kCount / kDeep;
#pragma unroll
      for (int k = 0; k < kSliceDepth; k += kDeep) {
#pragma unroll
        for (int i = 0; i < Count; i += kWide) {
          const auto loaded =
              *reinterpret_cast<const Loaded*>(operand.at(stage, first + place(owner, i), along + k));
#pragma unroll
          for (int j = 0; j < Loaded::kCount; ++j) by_depth[k + (j / kWide)][i + (j % kWide)] = loaded[j];
        }
      }
    }
  };
};

}  // namespace backreel::detail::gpu::portable
