#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/primitives/mma_types.h"

// Inline PTX that cuda::ptx lacks, for sm_80 and later.
namespace backreel::detail::gpu::ptx {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline void st_shared(uint32_t address, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

// Starts to fill 16 aligned bytes of shared memory: `bytes` of them from the source, the rest with zeros.
__device__ inline void cp_async(uint32_t destination, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(bytes)
               : "memory");
}

// As cp_async, for all 16 bytes. It has no L2 cache hint, which ptxas before 13.4 miscompiles: use
// Grid::read_once.
__device__ inline void cp_async(uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}

// As cp_async, for all 16 bytes or none. It takes fewer instructions than a count of bytes.
template <bool UsesL1 = false>
__device__ void cp_async_or_zeros(uint32_t destination, const void* source, bool is_zeros) {
  if constexpr (UsesL1) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 16, p; }"
                 :
                 : "r"(destination), "l"(source), "r"(int{is_zeros})
                 : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                 :
                 : "r"(destination), "l"(source), "r"(int{is_zeros})
                 : "memory");
  }
}

// As cp_async, for 4 or 8 bytes.
template <int Bytes>
__device__ void cp_async_small(uint32_t destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(destination), "l"(source), "n"(Bytes)
               : "memory");
}

// Asks the L2 cache for a line that will be read soon.
__device__ inline void prefetch_l2(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Closes a group of this thread's copies.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest `Pending` groups.
template <int Pending>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Counts one of `total` arrivals, and returns whether it is the last. That one sees all that the others wrote
// before, and leaves the counter at zero.
__device__ inline bool arrive_is_last(unsigned* counter, unsigned total) {
  unsigned earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(total - 1)
               : "memory");
  return earlier == total - 1;
}

// Waits until a counter has reached `value`, and then sees all that was written before its release. Returns
// what it found.
__device__ inline unsigned wait_acquire(const unsigned* counter, unsigned value) {
  unsigned seen;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen < value);
  return seen;
}

__device__ inline void store_release(unsigned* counter, unsigned value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

__device__ inline void arrive_release(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// Counts an arrival, and waits until there have been `total`. It then sees all that the others wrote before.
__device__ inline void arrive_and_wait(unsigned* counter, unsigned total) {
  arrive_release(counter);
  wait_acquire(counter, total);
}

// Among some of a block's warps. Barrier 0 belongs to __syncthreads.
template <int Threads>
__device__ void named_barrier_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

// Programmatic dependent launch (PDL): a kernel launched with `pdl` must call this before it touches global
// memory. It must not read through the non-coherent cache, which is for memory that nothing writes while the
// kernel lives.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Doubles the mask, and adds 1 if value >= threshold, which must not be 0. The carry makes it two
// instructions.
__device__ inline void shift_in_comparison(uint32_t& mask, uint32_t value, uint32_t threshold) {
  asm("{ .reg .u32 unused; add.cc.u32 unused, %1, %2; addc.u32 %0, %0, %0; }"
      : "+r"(mask)
      : "r"(value), "r"(0 - threshold));
}

// In two instructions, where the compiler would gather the comparisons into a mask first.
__device__ inline void count_if_greater(uint32_t& count, uint32_t value, uint32_t limit) {
  asm("{ .reg .pred p; setp.gt.u32 p, %1, %2; @p add.u32 %0, %0, 1; }"
      : "+r"(count)
      : "r"(value), "r"(limit));
}

// Four 8x8 matrices of 16-bit elements, spread over a warp.
struct Fragment {
  uint32_t registers[4];
};

// Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
template <bool Transpose>
__device__ Fragment ldmatrix(uint32_t row_address) {
  Fragment fragment;
  uint32_t(&r)[4] = fragment.registers;
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(row_address)
                 : "memory");
  }
  return fragment;
}

#define BACKREEL_MMA_SYNC(shape_and_types)                                                           \
  asm volatile("mma.sync.aligned." shape_and_types                                                   \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                      \
               : "r"(a.registers[0]), "r"(a.registers[1]), "r"(a.registers[2]), "r"(a.registers[3]), \
                 "r"(b_top), "r"(b_bottom))

// d [16, 8] += a [16, 16] times b [16, 8]. A lane holds columns 2 * (lane % 4) and the next, of rows
// lane / 4 and lane / 4 + 8. For T = float the operands are TF32, and K is 8.
template <class T>
__device__ void mma_sync(float* d, const Fragment& a, uint32_t b_top, uint32_t b_bottom) {
  if constexpr (std::is_same_v<T, Half>) {
    BACKREEL_MMA_SYNC("m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    BACKREEL_MMA_SYNC("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    static_assert(std::is_same_v<T, float>, "mma_sync has no instruction for this type");
    BACKREEL_MMA_SYNC("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
}

// As mma_sync, in f64 with a K of 8. Each pair is a lane's two elements along K: of its two rows of a, and of
// its column of b.
__device__ inline void mma_sync_f64(double* d, double2 a_top, double2 a_bottom, double2 b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a_top.x), "d"(a_bottom.x), "d"(a_top.y), "d"(a_bottom.y), "d"(b.x), "d"(b.y));
#else
  const auto quarter = [](double* row, double a, double b) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(row[0]), "+d"(row[1])
                 : "d"(a), "d"(b));
  };
  quarter(d, a_top.x, b.x);
  quarter(d + 2, a_bottom.x, b.x);
  quarter(d, a_top.y, b.y);
  quarter(d + 2, a_bottom.y, b.y);
#endif
}

// Given a plain cast, the compiler would keep an accumulator as integers and copy it around every wgmma.
__device__ inline uint32_t bits_of_accumulator(float value) {
  uint32_t bits;
  asm("mov.b32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// To the nearest. Tensor cores would only drop the bits.
__device__ inline uint32_t round_to_tf32(float value) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

// Two elements of type T in one word, each rounded to the nearest.
template <Float16 T>
__device__ uint32_t round_pair(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <Float16 T>
__device__ float2 widen_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, Half>) {
    float2 values;
    asm("{ .reg .f16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

// Within 2 ulps. A subnormal result is 0.
__device__ inline float ex2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Within an ulp. A subnormal result is 0.
__device__ inline float rcp(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

// a - b, for the two elements of type T in each word.
template <Float16 T>
__device__ uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  uint32_t difference;
  if constexpr (std::is_same_v<T, Half>) {
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  } else {
    // Before sm_90 bf16 has no subtraction.
    constexpr uint32_t kMinusOnes = 0xbf80bf80;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(difference) : "r"(b), "r"(kMinusOnes), "r"(a));
  }
  return difference;
}

}  // namespace backreel::detail::gpu::ptx
