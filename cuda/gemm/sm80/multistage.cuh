#pragma once

#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/ptx.cuh"
#include "cuda/primitives/warp.cuh"
#include "ops/gemm/matrix.h"

// The portable kernel's cp.async stages. Every thread loads and multiplies, so __syncthreads is all they
// need.
namespace backreel::detail::gpu::gemm_sm80 {

constexpr int kTile = 128;
constexpr int kThreads = 128;
constexpr int kStages = 3;
constexpr int kStepBytes = 128;
constexpr int kPanelBytes = kTile * kStepBytes;
constexpr int kStageBytes = 2 * kPanelBytes;
template <class T>
constexpr int kTileK = kStepBytes / sizeof(T);

// One operand of a tile: kTile rows of a or columns of b (its MN axis), by K. In shared memory it keeps
// the orientation it came in, as lines of 16-byte chunks.
template <class T, bool KMajor, bool Aligned>
class Operand {
 public:
  static constexpr bool kKMajor = KMajor;

  __device__ Operand(const Matrices& source, int64_t offset, int64_t mn, std::byte* panel)
      : next_(static_cast<const Bits*>(source.data) + offset + (own_line() * source.leading_stride) +
              (own_chunk() * Chunk::kCount)),
        stride_(source.leading_stride),
        mn_(static_cast<int>(std::min<int64_t>(mn, kTile))),
        panel_(panel) {}

  // Fetches the next step. Whatever lies past MN or K becomes zero, in both operands: it may
  // belong to another group, and zero times its infinity would be NaN.
  __device__ void fetch(int stage, int k) {
    const int lines = (KMajor ? mn_ : k) - own_line();
    const int length = (KMajor ? k : mn_) - (own_chunk() * Chunk::kCount);
    const int elements = min(max(length, 0), Chunk::kCount);
    std::byte* destination = panel_ + (stage * kStageBytes) + swizzled(own_line(), own_chunk());
#pragma unroll
    for (int line = 0; line < kLines; line += kLinesPerPass) {
      copy(destination + (line * kLineBytes), next_ + (line * stride_), line < lines ? elements : 0);
    }
    next_ += KMajor ? kTileK<T> : kTileK<T> * stride_;
  }

  __device__ const T* at(int stage, unsigned mn_index, unsigned k_index) const {
    const unsigned position = KMajor ? k_index : mn_index;
    const int chunk = swizzled(KMajor ? mn_index : k_index, position / Chunk::kCount);
    return reinterpret_cast<const T*>(panel_ + (stage * kStageBytes) + chunk) + (position % Chunk::kCount);
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  using Chunk = Pack<Bits>;
  static constexpr int kLines = KMajor ? kTile : kTileK<T>;
  static constexpr int kLineBytes = kPanelBytes / kLines;
  static constexpr int kChunksPerLine = kLineBytes / kPackBytes;
  static constexpr int kLinesPerPass = kThreads / kChunksPerLine;

  // What the swizzle must keep free of bank conflicts: one chunk each of 8 lines, or for MN-major f32 two
  // of 4.
  static constexpr int kLinesReadTogether = sizeof(T) == 4 && !KMajor ? 4 : 8;
  static_assert(kLinesPerPass % kLinesReadTogether == 0, "a thread's chunks must share one swizzle");

  static __device__ int own_line() { return threadIdx.x / kChunksPerLine; }
  static __device__ int own_chunk() { return threadIdx.x % kChunksPerLine; }

  // Puts the chunks that are read together in different banks.
  static __device__ int swizzled(unsigned line, unsigned chunk) {
    return (line * kLineBytes) +
           ((chunk ^ (line % kLinesReadTogether * (8 / kLinesReadTogether))) * kPackBytes);
  }

  static __device__ void copy(std::byte* destination, const Bits* source, int elements) {
    if constexpr (Aligned) {
      ptx::cp_async(ptx::shared_address(destination), source, sizeof(T) * elements);
    } else {
      Chunk chunk;
#pragma unroll
      for (int i = 0; i < Chunk::kCount; ++i) chunk[i] = i < elements ? source[i] : 0;
      *reinterpret_cast<Chunk*>(destination) = chunk;
    }
  }

  const Bits* next_;
  int64_t stride_;
  int mn_;
  std::byte* panel_;
};

// Both operands, read from global memory kStages - 1 steps ahead. Each step calls `refill`, then `advance`.
template <class T, bool AColumnMajor, bool BColumnMajor, bool Aligned>
class Stages {
 public:
  Operand<T, !AColumnMajor, Aligned> a;
  Operand<T, BColumnMajor, Aligned> b;

  __device__ Stages(const Matrices& left, const Matrices& right, const GemmProblem& tile, std::byte* shared)
      : a(left, tile.a_offset, tile.m, shared), b(right, tile.b_offset, tile.n, shared + kPanelBytes) {}

  // Returns when the first step of the next `k` can be read.
  __device__ void start(int k) {
    unfetched_ = k;
#pragma unroll
    for (writing_ = 0; writing_ < kStages - 1; ++writing_) refill();
    reading_ = 0;
    await_stage();
  }

  __device__ int stage() const { return reading_; }
  __device__ bool has_step() const { return unfetched_ > -(kStages - 1) * kTileK<T>; }

  __device__ void refill() {
    if (unfetched_ > 0) {
      const int k = min(unfetched_, kTileK<T>);
      a.fetch(writing_, k);
      b.fetch(writing_, k);
    }
    ptx::cp_async_commit();
    unfetched_ -= kTileK<T>;
  }

  __device__ void advance() {
    await_stage();
    writing_ = reading_;
    reading_ = reading_ == kStages - 1 ? 0 : reading_ + 1;
  }

 private:
  static __device__ void await_stage() {
    ptx::cp_async_wait<kStages - 2>();
    __syncthreads();
  }

  int unfetched_, reading_, writing_;
};

}  // namespace backreel::detail::gpu::gemm_sm80
