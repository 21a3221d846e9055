#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/primitives/ptx.cuh"
#include "cuda/primitives/sm90/tensor_map.h"
#include "cuda/primitives/sm90/warpgroup.cuh"

// The tensor cores of sm_90a. A warpgroup computes D [64, N] = A [64, K] times B [K, N], perhaps plus D, with
// B in shared memory, and A there or in registers. One instruction takes 32 bytes of K: a slice.
namespace backreel::detail::gpu::ptx {

// No wgmma may be in flight across a call, and __forceinline__ does not go on a lambda.
#define BACKREEL_INLINE_LAMBDA __attribute__((always_inline))

constexpr int kWgmmaM = 64;
constexpr int kMaxWgmmaN = 256;
template <MmaElement T>
constexpr int kWgmmaK = 32 / sizeof(T);

// Element i of a thread is row 16 * warp + 8 * (i / 2 % 2) + lane / 4 of D, and column
// 8 * (i / 4) + 2 * (lane % 4) + i % 2. A wgmma with a smaller N leaves the later ones alone.
template <int N>
using Accumulator = float[kWgmmaM * N / kWarpgroupThreads];

// The axis along which an operand is contiguous.
enum class Major { k, mn };

// An operand made of TmaTiles that follow each other in shared memory, and along M or N in the matrix.
template <class Tile, Major Order>
struct SwizzledOperand {
  using Element = typename Tile::Element;
  static_assert(Order == Major::k || Float16<Element>, "TF32 operands must be K-major");
  static_assert(Order == Major::k || Tile::kRows % kWgmmaK<Element> == 0, "a tile must hold whole slices");
  static constexpr Major kOrder = Order;
  static constexpr int kSlices = (Order == Major::k ? Tile::kColumns : Tile::kRows) / kWgmmaK<Element>;

  uint32_t address;

  // It counts in units of 16 bytes.
  __device__ uint64_t descriptor(int slice) const {
    constexpr uint32_t kNextSlice =
        kWgmmaK<Element> * (Order == Major::k ? sizeof(Element) : kSwizzleBytes) / 16;
    constexpr uint32_t kLeadingOffset = Tile::kBytes / 16;
    constexpr uint32_t kStrideOffset = kTileAlignment / 16;
    constexpr uint32_t kSwizzle128 = 1U << 30;
    const uint32_t start = ((address & 0x3ffff) / 16) + (slice * kNextSlice);
    return (uint64_t{kSwizzle128 | kStrideOffset} << 32) | (start + (kLeadingOffset << 16));
  }
};

// A K-major operand whose K is longer than a tile's rows. Its tiles follow each other along K.
template <class Tile>
struct LongOperand : SwizzledOperand<Tile, Major::k> {
  using First = SwizzledOperand<Tile, Major::k>;

  __device__ uint64_t descriptor(int slice) const {
    return First::descriptor((slice % First::kSlices) + (slice / First::kSlices * Tile::kBytes / 32));
  }
};

// A K-major operand with no swizzle: 16 bytes of each of `Rows` rows, then the next 16 of each.
template <MmaElement T, int Rows>
struct InterleavedOperand {
  using Element = T;
  static constexpr Major kOrder = Major::k;

  uint32_t address;

  __device__ uint64_t descriptor(int slice) const {
    constexpr uint64_t kStrideOffset = 8;
    return (kStrideOffset << 32) | (((address & 0x3ffff) / 16) + (slice * 2 * Rows) + (Rows << 16));
  }
};

// Slices of an A, each laid out as for mma_sync in every warp. The registers must not change until the wgmmas
// are done.
template <MmaElement T, int Slices>
struct RegisterOperand {
  using Element = T;
  static constexpr int kSlices = Slices;

  Fragment slices[kSlices];

  __device__ uint64_t two_registers(int slice, int first) const {
    uint64_t both;
    asm("mov.b64 %0, {%1, %2};"
        : "=l"(both)
        : "r"(slices[slice].registers[first]), "r"(slices[slice].registers[first + 1]));
    return both;
  }
};

// An asm statement must spell out its registers.
// clang-format off
#define BACKREEL_D_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define BACKREEL_D_32 BACKREEL_D_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define BACKREEL_D_48 BACKREEL_D_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define BACKREEL_D_64 BACKREEL_D_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define BACKREEL_D_80 BACKREEL_D_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define BACKREEL_D_96 BACKREEL_D_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define BACKREEL_D_112 BACKREEL_D_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define BACKREEL_D_128 BACKREEL_D_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define BACKREEL_D_144 BACKREEL_D_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define BACKREEL_D_160 BACKREEL_D_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define BACKREEL_D_176 BACKREEL_D_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define BACKREEL_D_192 BACKREEL_D_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define BACKREEL_D_208 BACKREEL_D_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define BACKREEL_D_224 BACKREEL_D_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define BACKREEL_D_240 BACKREEL_D_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define BACKREEL_D_256 BACKREEL_D_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define BACKREEL_BIND_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BACKREEL_BIND_8(i) BACKREEL_BIND_4(i), BACKREEL_BIND_4(i + 4)
#define BACKREEL_BOUND_16 BACKREEL_BIND_8(0)
#define BACKREEL_BOUND_32 BACKREEL_BOUND_16, BACKREEL_BIND_8(8)
#define BACKREEL_BOUND_48 BACKREEL_BOUND_32, BACKREEL_BIND_8(16)
#define BACKREEL_BOUND_64 BACKREEL_BOUND_48, BACKREEL_BIND_8(24)
#define BACKREEL_BOUND_80 BACKREEL_BOUND_64, BACKREEL_BIND_8(32)
#define BACKREEL_BOUND_96 BACKREEL_BOUND_80, BACKREEL_BIND_8(40)
#define BACKREEL_BOUND_112 BACKREEL_BOUND_96, BACKREEL_BIND_8(48)
#define BACKREEL_BOUND_128 BACKREEL_BOUND_112, BACKREEL_BIND_8(56)
#define BACKREEL_BOUND_144 BACKREEL_BOUND_128, BACKREEL_BIND_8(64)
#define BACKREEL_BOUND_160 BACKREEL_BOUND_144, BACKREEL_BIND_8(72)
#define BACKREEL_BOUND_176 BACKREEL_BOUND_160, BACKREEL_BIND_8(80)
#define BACKREEL_BOUND_192 BACKREEL_BOUND_176, BACKREEL_BIND_8(88)
#define BACKREEL_BOUND_208 BACKREEL_BOUND_192, BACKREEL_BIND_8(96)
#define BACKREEL_BOUND_224 BACKREEL_BOUND_208, BACKREEL_BIND_8(104)
#define BACKREEL_BOUND_240 BACKREEL_BOUND_224, BACKREEL_BIND_8(112)
#define BACKREEL_BOUND_256 BACKREEL_BOUND_240, BACKREEL_BIND_8(120)

// i0 to i4 name the five operands that follow the accumulator's. TF32 takes no flags that transpose.
#define BACKREEL_WGMMA(n, types, i0, i1, i2, i3, transposes_a, transposes_b)                          \
  if constexpr (requires { a.slices; }) {                                                             \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " i2 ", 0; .reg .b32 a<4>;\n"                        \
                 "mov.b64 {a0, a1}, " i0 "; mov.b64 {a2, a3}, " i3 ";\n"                              \
                 "wgmma.mma_async.sync.aligned.m64n" #n types " {" BACKREEL_D_##n "}, "               \
                 "{a0, a1, a2, a3}, " i1 ", p, 1, 1" transposes_b "; }"                               \
                 : BACKREEL_BOUND_##n                                                                 \
                 : "l"(a.two_registers(slice, 0)), "l"(b.descriptor(slice)), "r"(int{accumulate}),    \
                   "l"(a.two_registers(slice, 2)), "n"(int{B::kOrder == Major::mn})                   \
                 : "memory");                                                                         \
  } else {                                                                                            \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " i2 ", 0;\n"                                        \
                 "wgmma.mma_async.sync.aligned.m64n" #n types " {" BACKREEL_D_##n "}, " i0 ", " i1    \
                 ", p, 1, 1" transposes_a transposes_b "; }"                                          \
                 : BACKREEL_BOUND_##n                                                                 \
                 : "l"(a.descriptor(slice)), "l"(b.descriptor(slice)), "r"(int{accumulate}),          \
                   "n"(int{A::kOrder == Major::mn}), "n"(int{B::kOrder == Major::mn})                 \
                 : "memory");                                                                         \
  }
#define BACKREEL_WGMMA_N(n, i0, i1, i2, i3, i4)                                                       \
  if constexpr (N == n) {                                                                             \
    if constexpr (std::is_same_v<T, Half>) {                                                          \
      BACKREEL_WGMMA(n, "k16.f32.f16.f16", i0, i1, i2, i3, ", " i3, ", " i4)                          \
    } else if constexpr (std::is_same_v<T, BFloat16>) {                                               \
      BACKREEL_WGMMA(n, "k16.f32.bf16.bf16", i0, i1, i2, i3, ", " i3, ", " i4)                        \
    } else {                                                                                          \
      static_assert(std::is_same_v<T, float>, "wgmma has no instruction for this type");              \
      BACKREEL_WGMMA(n, "k8.f32.tf32.tf32", i0, i1, i2, i3, "", "")                                   \
    }                                                                                                 \
  }

template <int N, int Count, class A, class B>
__device__ __forceinline__ void wgmma(float (&d)[Count], A a, B b, int slice, bool accumulate) {
  using T = typename A::Element;
  static_assert(std::is_same_v<T, typename B::Element>, "wgmma's operands must have one type");
  static_assert(N > 0 && N <= kMaxWgmmaN && N % 16 == 0, "wgmma's N must be a multiple of 16, up to 256");
  static_assert(sizeof(d) >= sizeof(Accumulator<N>), "the accumulator is too small for this N");
  BACKREEL_WGMMA_N(16, "%8", "%9", "%10", "%11", "%12")
  BACKREEL_WGMMA_N(32, "%16", "%17", "%18", "%19", "%20")
  BACKREEL_WGMMA_N(48, "%24", "%25", "%26", "%27", "%28")
  BACKREEL_WGMMA_N(64, "%32", "%33", "%34", "%35", "%36")
  BACKREEL_WGMMA_N(80, "%40", "%41", "%42", "%43", "%44")
  BACKREEL_WGMMA_N(96, "%48", "%49", "%50", "%51", "%52")
  BACKREEL_WGMMA_N(112, "%56", "%57", "%58", "%59", "%60")
  BACKREEL_WGMMA_N(128, "%64", "%65", "%66", "%67", "%68")
  BACKREEL_WGMMA_N(144, "%72", "%73", "%74", "%75", "%76")
  BACKREEL_WGMMA_N(160, "%80", "%81", "%82", "%83", "%84")
  BACKREEL_WGMMA_N(176, "%88", "%89", "%90", "%91", "%92")
  BACKREEL_WGMMA_N(192, "%96", "%97", "%98", "%99", "%100")
  BACKREEL_WGMMA_N(208, "%104", "%105", "%106", "%107", "%108")
  BACKREEL_WGMMA_N(224, "%112", "%113", "%114", "%115", "%116")
  BACKREEL_WGMMA_N(240, "%120", "%121", "%122", "%123", "%124")
  BACKREEL_WGMMA_N(256, "%128", "%129", "%130", "%131", "%132")
}
// clang-format on

// Issues and commits one group of wgmmas, over consecutive slices. It runs while the caller goes on.
template <int N, int Slices, int Count, class A, class B>
__device__ __forceinline__ void wgmma_group(float (&d)[Count], A a, B b, int first_slice, bool accumulate) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < Slices; ++i) wgmma<N>(d, a, b, first_slice + i, accumulate || i > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the newest `Pending` groups.
template <int Pending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving an accumulator's reads up, or its writes down, past this point.
template <int N, int Count>
__device__ __forceinline__ void pin(float (&d)[Count]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) asm volatile("" : "+f"(d[i]));
}

// As wgmma_wait, where that completes this accumulator.
template <int N, int Pending = 0, int Count>
__device__ __forceinline__ void wgmma_wait_for(float (&d)[Count]) {
  wgmma_wait<Pending>();
  pin<N>(d);
}

// Stores four 8x8 matrices of 16-bit elements. Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
__device__ inline void stmatrix(uint32_t row_address, const uint32_t* registers) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(registers[0]), "r"(registers[1]), "r"(registers[2]), "r"(registers[3])
               : "memory");
}

// The same, with each matrix transposed.
__device__ inline void stmatrix_trans(uint32_t row_address, const uint32_t* registers) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(registers[0]), "r"(registers[1]), "r"(registers[2]), "r"(registers[3])
               : "memory");
}

}  // namespace backreel::detail::gpu::ptx
