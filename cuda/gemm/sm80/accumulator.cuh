#pragma once

#include "core/kernels/convert.h"
#include "cuda/gemm/sm80/multistage.cuh"
#include "cuda/primitives/promotion.cuh"

// The portable kernel's two mainloops, in which a warp accumulates its quarter of a tile.
namespace backreel::detail::gpu::gemm_sm80 {

constexpr int kWarpTile = kTile / 2;
constexpr int kValuesPerThread = kWarpTile * kWarpTile / kWarpThreads;

__device__ inline int warp_first_row() { return warp_index() / 2 * kWarpTile; }
__device__ inline int warp_first_column() { return warp_index() % 2 * kWarpTile; }

// A warp's results on their way out. The padding spreads a column over the banks.
template <class Out>
using Staged = Out[kWarpTile][kWarpTile + 8];

// On tensor cores, as 16x8 blocks in mma's layout. f32 is rounded to TF32.
template <class T>
struct MmaAccumulator {
  using Element = T;
  static constexpr int kPromotionInterval = kTensorCorePromotionSteps * kTileK<T>;

  float values[kValuesPerThread] = {};

  // Shared memory is read one slice ahead.
  template <class Stages>
  __device__ void mainloop(Stages& stages) {
    Slice slices[2];
    slices[0].load(stages, 0);
    while (stages.has_step()) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice == kSlices - 1) stages.advance();
        slices[(slice + 1) % 2].load(stages, (slice + 1) % kSlices);
        if (slice == 0) stages.refill();
        add(slices[slice % 2]);
      }
    }
  }

  template <class Stages, class Out>
  __device__ void write_to(Staged<Out>& staged) const {
#pragma unroll
    for (int row = 0; row < kWarpTile; row += 8) {
#pragma unroll
      for (int column = 0; column < kWarpTile; column += 8) {
        const float* pair = &values[mma_start(row / 16, column / 8) + (row % 16 / 4)];
        Out* place = &staged[row + (lane_index() / 4)][column + (lane_index() % 4 * 2)];
        *reinterpret_cast<Pack<Out, 2>*>(place) = {convert<Out>(pair[0]), convert<Out>(pair[1])};
      }
    }
  }

 private:
  static constexpr int kFragmentSide = 16;
  static constexpr int kFragments = kWarpTile / kFragmentSide;
  static constexpr int kMatrixK = kPackBytes / sizeof(T);
  static constexpr int kSlices = kTileK<T> / (2 * kMatrixK);

  // What a warp multiplies for one mma's worth of K.
  struct Slice {
    ptx::Fragment a[kFragments], b[kFragments];

    template <class Stages>
    __device__ void load(const Stages& stages, int slice) {
      const int k_index = slice * 2 * kMatrixK;
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        a[i] = fragment<true>(stages.a, stages.stage(), warp_first_row() + (i * kFragmentSide), k_index);
        b[i] = fragment<false>(stages.b, stages.stage(), warp_first_column() + (i * kFragmentSide), k_index);
      }
    }
  };

  // Its four matrices go along MN first, as mma wants of a, or along K first, as it wants of b.
  template <bool MnFirst, class Operand>
  static __device__ ptx::Fragment fragment(const Operand& operand, int stage, int mn_index, int k_index) {
    const auto in_matrix = [&](int matrix, int mn_offset, int k_offset) {
      return operand.at(stage, mn_index + (8 * (MnFirst ? matrix % 2 : matrix / 2)) + mn_offset,
                        k_index + (kMatrixK * (MnFirst ? matrix / 2 : matrix % 2)) + k_offset);
    };
    const int lane = lane_index();
    ptx::Fragment result;
    if constexpr (Operand::kKMajor) {
      result = ptx::ldmatrix<false>(ptx::shared_address(in_matrix(lane / 8, lane % 8, 0)));
    } else if constexpr (sizeof(T) == 2) {
      result = ptx::ldmatrix<true>(ptx::shared_address(in_matrix(lane / 8, 0, lane % 8)));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) result.registers[i] = __float_as_uint(*in_matrix(i, lane / 4, lane % 4));
    }
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (uint32_t& matrix : result.registers) matrix = ptx::round_to_tf32(__uint_as_float(matrix));
    }
    return result;
  }

  static __device__ constexpr int mma_start(int down, int across) {
    return ((down * 2 * kFragments) + across) * 4;
  }

  __device__ void add(const Slice& slice) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kFragments; ++j) {
        const uint32_t* halves = &slice.b[j / 2].registers[j % 2 * 2];
        ptx::mma_sync<T>(&values[mma_start(i, j)], slice.a[i], halves[0], halves[1]);
      }
    }
  }
};

// In full f32, on CUDA cores. A thread has 16 rows by 8 columns.
struct SimtAccumulator {
  using Element = float;
  // One long chain in f32 stops growing after 2^24 like terms, and loses accuracy well before.
  static constexpr int kPromotionInterval = 1024;

  float values[kValuesPerThread] = {};

  template <class Stages>
  __device__ void mainloop(Stages& stages) {
    for (; stages.has_step(); stages.advance()) {
      stages.refill();
      // Unrolled any further, the loop would not fit the instruction cache.
#pragma unroll 4
      for (int k_index = 0; k_index < kTileK<float>; k_index += kSliceK) {
        ThreadOperand<kRows, decltype(stages.a)> a;
        ThreadOperand<kColumns, decltype(stages.b)> b;
        a.load(stages.a, stages.stage(), warp_first_row(), lane_index() / kLanesAcross, k_index);
        b.load(stages.b, stages.stage(), warp_first_column(), lane_index() % kLanesAcross, k_index);
#pragma unroll
        for (int k = 0; k < kSliceK; ++k) {
#pragma unroll
          for (int i = 0; i < kValuesPerThread; ++i) {
            values[i] = fma(a.by_k[k][i / kColumns], b.by_k[k][i % kColumns], values[i]);
          }
        }
      }
    }
  }

  template <class Stages>
  __device__ void write_to(Staged<float>& staged) const {
#pragma unroll
    for (int i = 0; i < kValuesPerThread; ++i) {
      const int row =
          ThreadOperand<kRows, decltype(Stages::a)>::place(lane_index() / kLanesAcross, i / kColumns);
      const int column =
          ThreadOperand<kColumns, decltype(Stages::b)>::place(lane_index() % kLanesAcross, i % kColumns);
      staged[row][column] = values[i];
    }
  }

 private:
  static constexpr int kRows = 16;
  static constexpr int kColumns = kValuesPerThread / kRows;
  static constexpr int kLanesAcross = kWarpTile / kColumns;
  static constexpr int kSliceK = 2;

  // A thread's rows of a, or columns of b. They are dealt out in whichever way lets it load several at once.
  template <int Count, class Operand>
  struct ThreadOperand {
    float by_k[kSliceK][Count];

    static __device__ int place(int owner, int i) {
      constexpr int kContiguous = Operand::kKMajor ? 1 : Pack<float>::kCount;
      return (((i / kContiguous * (kWarpTile / Count)) + owner) * kContiguous) + (i % kContiguous);
    }

    __device__ void load(const Operand& operand, int stage, int first, int owner, int k_index) {
      using Loaded = std::conditional_t<Operand::kKMajor, Pack<float, kSliceK>, Pack<float>>;
      constexpr int kAlongK = Operand::kKMajor ? Loaded::kCount : 1;
      constexpr int kAlongMn = Loaded::kCount / kAlongK;
#pragma unroll
      for (int k = 0; k < kSliceK; k += kAlongK) {
#pragma unroll
        for (int i = 0; i < Count; i += kAlongMn) {
          const auto loaded =
              *reinterpret_cast<const Loaded*>(operand.at(stage, first + place(owner, i), k_index + k));
#pragma unroll
          for (int j = 0; j < Loaded::kCount; ++j) by_k[k + (j / kAlongMn)][i + (j % kAlongMn)] = loaded[j];
        }
      }
    }
  };
};

}  // namespace backreel::detail::gpu::gemm_sm80
