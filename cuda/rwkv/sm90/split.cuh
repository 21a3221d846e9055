#pragma once

#include "cuda/primitives/sm90/tma.cuh"
#include "cuda/primitives/sm90/wgmma.cuh"

// Matrices of 64 rows in split bf16: a value is hi + lo, which has 16 bits of precision and f32's range. A
// product of two takes three on the tensor cores, and leaves out lo times lo.
namespace backreel::detail::gpu::rwkv_sm90 {

using ptx::Major;
using Box = TmaTile<BFloat16, ptx::kWgmmaM>;
constexpr int kSliceColumns = ptx::kWgmmaK<BFloat16>;

// A thread's element i, in an accumulator or an operand in registers, is this far from its first.
__device__ constexpr int row_step(int i) { return 8 * (i / 2 % 2); }
__device__ constexpr int column_step(int i) { return (8 * (i / 4)) + (i % 2); }
__device__ inline int first_row() { return (16 * warp_index()) + (lane_index() / 4); }
__device__ inline int first_column() { return 2 * (lane_index() % 4); }

// Hides a value's origin. The compiler would compute all that follows from a thread's index before the loop
// over chunks, and spill it.
template <class Integer>
__device__ Integer unhoisted(Integer value) {
  asm volatile("" : "+r"(value));
  return value;
}

// What a lane gives to ldmatrix or stmatrix for a slice of such a matrix, in a box that holds it as it is, or
// transposed.
__device__ inline int slice_offset(int slice) {
  return swizzled_offset((16 * warp_index()) + (lane_index() % 16), (2 * slice) + (lane_index() / 16));
}
__device__ inline int transposed_slice_offset(int slice) {
  const int lane = lane_index();
  return swizzled_offset((8 * (lane / 16)) + (lane % 8), (2 * warp_index()) + (lane / 8 % 2)) +
         (slice * kSliceColumns * kSwizzleBytes);
}

template <class T, int Columns>
struct Packed : ptx::RegisterOperand<T, Columns / kSliceColumns> {
  __device__ uint32_t& pair(int i) { return this->slices[i / 8].registers[i / 2 % 4]; }
  __device__ uint32_t pair(int i) const { return this->slices[i / 8].registers[i / 2 % 4]; }
  __device__ float operator[](int i) const {
    const float2 values = ptx::widen_pair<T>(pair(i));
    return i % 2 == 0 ? values.x : values.y;
  }

  template <class Element>
  static __device__ __forceinline__ Packed rounded(const Element& element) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < Columns / 2; i += 2) packed.pair(i) = ptx::round_pair<T>(element(i), element(i + 1));
    return packed;
  }

  static __device__ __forceinline__ Packed load_transposed(uint32_t box) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < Packed::kSlices; ++i) {
      packed.slices[i] = ptx::ldmatrix<true>(box + transposed_slice_offset(i));
    }
    return packed;
  }

  __device__ __forceinline__ void store_transposed(uint32_t box) const {
#pragma unroll
    for (int i = 0; i < Packed::kSlices; ++i) {
      ptx::stmatrix_trans(box + transposed_slice_offset(i), this->slices[i].registers);
    }
  }
};

// Without HasLo, lo is zero and costs no product.
template <class Operand, bool HasLo = true>
struct Split {
  static constexpr bool kHasLo = HasLo;
  Operand hi, lo;
};

template <int Columns>
__device__ __forceinline__ Split<Packed<BFloat16, Columns>> split(float* values) {
  using Part = Packed<BFloat16, Columns>;
  const Part hi = Part::rounded([&](int i) { return values[i]; });
  return {hi, Part::rounded([&](int i) { return values[i] - hi[i]; })};
}

template <int Columns, std::invocable<int> Element>
__device__ __forceinline__ auto split(const Element& element) {
  float values[Columns / 2];
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) values[i] = element(i);
  return split<Columns>(values);
}

// Both 16-bit types split exactly.
template <class T, int Columns>
__device__ __forceinline__ auto split(const Packed<T, Columns>& values) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return Split<Packed<T, Columns>, false>{values, {}};
  } else {
    return split<Columns>([&](int i) { return values[i]; });
  }
}

// 64 x 64 in shared memory.
struct alignas(kTileAlignment) SplitTile {
  std::byte hi[Box::kBytes], lo[Box::kBytes];

  __device__ uint32_t address() const { return ptx::shared_address(hi); }

  __device__ float at(int row, int column) const {
    const int offset = swizzled_offset(row, column / 8) + (column % 8 * sizeof(BFloat16));
    const auto part = [&](const std::byte* box) { return *reinterpret_cast<const uint16_t*>(box + offset); };
    return ptx::widen_pair<BFloat16>(part(hi)).x + ptx::widen_pair<BFloat16>(part(lo)).x;
  }

  // From an element on, as an operand whose K runs along the rows for Major::k, and else down the columns.
  template <Major Order>
  __device__ Split<ptx::SwizzledOperand<Box, Order>> operand(int row = 0, int column = 0) const {
    const uint32_t first = address() + (row * kSwizzleBytes) + (column * sizeof(BFloat16));
    return {{first}, {first + Box::kBytes}};
  }

  template <bool Transpose>
  __device__ Split<ptx::Fragment> ldmatrix(int offset) const {
    return {ptx::ldmatrix<Transpose>(address() + offset),
            ptx::ldmatrix<Transpose>(address() + Box::kBytes + offset)};
  }

  template <int Columns>
  __device__ __forceinline__ void store(int first_column, const Split<Packed<BFloat16, Columns>>& matrix) {
#pragma unroll
    for (int i = 0; i < Columns / kSliceColumns; ++i) {
      const uint32_t to = address() + slice_offset((first_column / kSliceColumns) + i);
      ptx::stmatrix(to, matrix.hi.slices[i].registers);
      ptx::stmatrix(to + Box::kBytes, matrix.lo.slices[i].registers);
    }
  }

  template <class Matrix>
  __device__ __forceinline__ void store_transposed(int first_row, const Matrix& matrix) {
    matrix.hi.store_transposed(address() + (first_row * kSwizzleBytes));
    matrix.lo.store_transposed(address() + Box::kBytes + (first_row * kSwizzleBytes));
  }
};

// The block's shared memory, at a constant address, so that every descriptor is an immediate. It follows the
// 1 KiB that CUDA reserves. Given a symbol, ptxas would keep some hundred descriptors in registers.
template <class Shared>
__device__ Shared& shared_memory() {
  constexpr uint32_t kAddress = 1024;
  extern __shared__ __align__(kTileAlignment) std::byte bytes[];
  if (ptx::shared_address(bytes) != kAddress) __trap();
  return *static_cast<Shared*>(__cvta_shared_to_generic(kAddress));
}

// Lets every warp's wgmmas read what each thread has stored.
__device__ inline void publish_tiles() {
  ptx::fence_proxy_async();
  __syncthreads();
}

// How many groups of wgmmas `multiply` commits for two operands that have a lo.
constexpr int kGroupsPerProduct = 3;

// Starts d = a b, or d += a b. The small terms come first, since tensor cores truncate as they add.
template <int N, int K, int Count, class A, class B>
__device__ __forceinline__ void multiply(float (&d)[Count], const A& a, const B& b, bool accumulate) {
  constexpr int kSlices = K / kSliceColumns;
  ptx::wgmma_group<N, kSlices>(d, a.hi, b.lo, 0, accumulate);
  if constexpr (A::kHasLo) ptx::wgmma_group<N, kSlices>(d, a.lo, b.hi, 0, true);
  ptx::wgmma_group<N, kSlices>(d, a.hi, b.hi, 0, true);
}

// d += a b in one warp, as mma_sync does it. `top` and `bottom` pick the registers of b.
__device__ __forceinline__ void multiply_in_warp(float* d, const Split<ptx::Fragment>& a,
                                                 const Split<ptx::Fragment>& b, int top, int bottom) {
  ptx::mma_sync<BFloat16>(d, a.hi, b.lo.registers[top], b.lo.registers[bottom]);
  ptx::mma_sync<BFloat16>(d, a.lo, b.hi.registers[top], b.hi.registers[bottom]);
  ptx::mma_sync<BFloat16>(d, a.hi, b.hi.registers[top], b.hi.registers[bottom]);
}

}  // namespace backreel::detail::gpu::rwkv_sm90
