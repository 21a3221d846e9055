#pragma once

#include <backreel/dtype.h>

#include <cstdint>
#include <type_traits>

#include "cuda/primitives/sm90/tensor_map.h"

// The tensor cores of sm_90a. Four warps work as one, and read both operands from boxes in shared memory.
namespace backreel::detail::gpu::ptx {

constexpr int kWarpgroupThreads = 128;
// A wgmma multiplies [kWgmmaSide, depth] by [depth, Width]. The depth is a quarter of a box.
constexpr int kWgmmaSide = 64;
constexpr int kWidestWgmma = 256;
constexpr int kWgmmaWidthStep = 16;
constexpr int kSlicesPerBox = 4;

// Element i of a thread is row 16 * warp + 8 * (i / 2 % 2) + lane / 4 of the result, and column
// 8 * (i / 4) + 2 * (lane % 4) + i % 2. A narrow wgmma leaves the later ones alone.
using WgmmaSums = float[kWgmmaSide * kWidestWgmma / kWarpgroupThreads];

// Boxes that follow each other in shared memory, and are side by side in the matrix. Only 16-bit types can
// do without `DepthIsAdjacent`.
template <class T, bool DepthIsAdjacent>
struct WgmmaOperand {
  static_assert(DepthIsAdjacent || sizeof(T) == 2);
  using Element = T;
  static constexpr int kTransposed = DepthIsAdjacent ? 0 : 1;
  // A descriptor counts in units of 16 bytes.
  static constexpr int kNextSlice = (DepthIsAdjacent ? kBoxLineBytes : kBoxBytes<T>) / kSlicesPerBox / 16;

  uint32_t address;

  __device__ uint64_t descriptor(int slice) const {
    constexpr uint32_t kNextBox = kBoxBytes<T> / 16;
    constexpr uint32_t kNextEightLines = 8 * kBoxLineBytes / 16;
    constexpr uint32_t kSwizzled = 1U << 30;
    const uint32_t start = ((address & 0x3ffff) / 16) + (slice * kNextSlice);
    return (uint64_t{kSwizzled | kNextEightLines} << 32) | (start + (kNextBox << 16));
  }
};

// Rows of 16-bit elements with no swizzle: 16 bytes of each of `Rows` rows, then the next 16 of each.
template <class T, int Rows>
struct InterleavedOperand {
  using Element = T;
  static constexpr int kTransposed = 0;

  uint32_t address;

  __device__ uint64_t descriptor(int slice) const {
    constexpr uint64_t kNextEightRows = 8;
    return (kNextEightRows << 32) | (((address & 0x3ffff) / 16) + (slice * 2 * Rows) + (Rows << 16));
  }
};

// An asm statement must spell out its registers.
// clang-format off
#define BACKREEL_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define BACKREEL_SUMS_32 BACKREEL_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define BACKREEL_SUMS_48 BACKREEL_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define BACKREEL_SUMS_64 BACKREEL_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define BACKREEL_SUMS_80 BACKREEL_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define BACKREEL_SUMS_96 BACKREEL_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define BACKREEL_SUMS_112 BACKREEL_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define BACKREEL_SUMS_128 BACKREEL_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define BACKREEL_SUMS_144 BACKREEL_SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define BACKREEL_SUMS_160 BACKREEL_SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define BACKREEL_SUMS_176 BACKREEL_SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define BACKREEL_SUMS_192 BACKREEL_SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define BACKREEL_SUMS_208 BACKREEL_SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define BACKREEL_SUMS_224 BACKREEL_SUMS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define BACKREEL_SUMS_240 BACKREEL_SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define BACKREEL_SUMS_256 BACKREEL_SUMS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define BACKREEL_BIND_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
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

#define BACKREEL_WGMMA(width, types, operands, add_operand, transposes)                          \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " add_operand ", 0;\n"                        \
               "wgmma.mma_async.sync.aligned.m64n" #width types " {" BACKREEL_SUMS_##width "}, " \
               operands ", add, 1, 1" transposes "; }"                                           \
               : BACKREEL_BOUND_##width                                                          \
               : "l"(left.descriptor(slice)), "l"(right.descriptor(slice)), "r"(int{add}),       \
                 "n"(Left::kTransposed), "n"(Right::kTransposed)                                 \
               : "memory")
#define BACKREEL_AT_WIDTH(width, operands, add_operand, transposes)                              \
  if constexpr (Width == width) {                                                                \
    if constexpr (std::is_same_v<T, Half>) {                                                     \
      BACKREEL_WGMMA(width, "k16.f32.f16.f16", operands, add_operand, ", " transposes);          \
    } else if constexpr (std::is_same_v<T, BFloat16>) {                                          \
      BACKREEL_WGMMA(width, "k16.f32.bf16.bf16", operands, add_operand, ", " transposes);        \
    } else {                                                                                     \
      BACKREEL_WGMMA(width, "k8.f32.tf32.tf32", operands, add_operand, "");                      \
    }                                                                                            \
  }

template <int Width, class Left, class Right>
__device__ __forceinline__ void wgmma(WgmmaSums& sums, Left left, Right right, int slice, bool add) {
  using T = typename Left::Element;
  static_assert(Width > 0 && Width <= kWidestWgmma && Width % kWgmmaWidthStep == 0);
  BACKREEL_AT_WIDTH(16, "%8, %9", "%10", "%11, %12")
  BACKREEL_AT_WIDTH(32, "%16, %17", "%18", "%19, %20")
  BACKREEL_AT_WIDTH(48, "%24, %25", "%26", "%27, %28")
  BACKREEL_AT_WIDTH(64, "%32, %33", "%34", "%35, %36")
  BACKREEL_AT_WIDTH(80, "%40, %41", "%42", "%43, %44")
  BACKREEL_AT_WIDTH(96, "%48, %49", "%50", "%51, %52")
  BACKREEL_AT_WIDTH(112, "%56, %57", "%58", "%59, %60")
  BACKREEL_AT_WIDTH(128, "%64, %65", "%66", "%67, %68")
  BACKREEL_AT_WIDTH(144, "%72, %73", "%74", "%75, %76")
  BACKREEL_AT_WIDTH(160, "%80, %81", "%82", "%83, %84")
  BACKREEL_AT_WIDTH(176, "%88, %89", "%90", "%91, %92")
  BACKREEL_AT_WIDTH(192, "%96, %97", "%98", "%99, %100")
  BACKREEL_AT_WIDTH(208, "%104, %105", "%106", "%107, %108")
  BACKREEL_AT_WIDTH(224, "%112, %113", "%114", "%115, %116")
  BACKREEL_AT_WIDTH(240, "%120, %121", "%122", "%123, %124")
  BACKREEL_AT_WIDTH(256, "%128, %129", "%130", "%131, %132")
}
// clang-format on

// Starts a batch that multiplies some slices of the depth into `sums` or, with `add`, onto them.
template <int Width, int Slices, class Left, class Right>
__device__ __forceinline__ void start_batch(WgmmaSums& sums, Left left, Right right, int first_slice,
                                            bool add) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < Slices; ++i) wgmma<Width>(sums, left, right, first_slice + i, add || i > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the newest `Pending` batches.
template <int Pending>
__device__ void wait_for_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Waits for every batch. Binding the sums keeps the compiler from reading them sooner.
template <int Width>
__device__ __forceinline__ void wait_for_sums(WgmmaSums& sums) {
  wait_for_batches<0>();
#pragma unroll
  for (int i = 0; i < Width / 2; ++i) asm volatile("" : "+f"(sums[i]));
}

// A warpgroup that needs few registers passes the rest to those that hold sums.
template <int Registers>
__device__ void keep_only_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
__device__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Writes four 8x8 matrices of 16-bit elements, each transposed. Lanes 8i to 8i + 7 give the addresses of the
// lines of matrix i.
__device__ inline void store_transposed(uint32_t line_address, const uint32_t* quarters) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(line_address),
               "r"(quarters[0]), "r"(quarters[1]), "r"(quarters[2]), "r"(quarters[3])
               : "memory");
}

}  // namespace backreel::detail::gpu::ptx
