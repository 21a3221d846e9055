#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/ptx.cuh"
#include "ops/common/kernel_override.h"
#include "ops/token_shift/token_shift_params.h"

// One launch with two kinds of block. In the first few, a thread takes one column of one sequence's ends,
// where the caches are read and written. In the rest, a thread streams one column of kTokens tokens, and
// skips those at a boundary. So the streaming loads never wait for the search of the boundaries.
namespace backreel::detail {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
// Tokens per streaming thread. All but one find their neighbour in registers.
constexpr int kTokens = 4;

// Two 16-bit elements, which one instruction subtracts.
template <class T>
struct Pair {
  uint32_t bits;
};

template <class T>
__device__ T minus(T a, T b) {
  return convert<T>(widen(a) - widen(b));
}

template <class T>
__device__ Pair<T> minus(Pair<T> a, Pair<T> b) {
  return {ptx::subtract_pairs<T>(a.bits, b.bits)};
}

template <class T>
__device__ Pack<T> minus(Pack<T> a, Pack<T> b) {
#pragma unroll
  for (int i = 0; i < a.kCount; ++i) a[i] = minus(a[i], b[i]);
  return a;
}

// The first boundary that is not before `position`, or one at most kThreads earlier. A kThreads-ary search by
// the whole block: up to kThreads boundaries take no iteration, and kThreads^2 take one.
__device__ int64_t boundary_near(const Sequences& sequences, int64_t position) {
  Range range{0, sequences.count + 1};
  while (range.size() > kThreads) {
    const int64_t step = divide_up(range.size(), kThreads);
    const int64_t probe = range.begin + (threadIdx.x * step);
    const int before = __syncthreads_count(probe < range.end && sequences.boundaries[probe] < position);
    range = {range.begin + (max(before - 1, 0) * step), std::min(range.begin + (before * step), range.end)};
  }
  return range.begin;
}

// Bit i says whether a boundary lies at own + i. Every thread's `own` lies within the block's `span`.
__device__ unsigned packed_boundaries_from(const Sequences& sequences, int64_t own, Range span) {
  __shared__ unsigned masks[kThreads];
  masks[threadIdx.x] = 0;
  __syncthreads();
  for (int64_t i = boundary_near(sequences, span.begin) + threadIdx.x;; i += kThreads) {
    const int64_t boundary = i <= sequences.count ? sequences.boundaries[i] : span.end;
    if (boundary >= span.begin && boundary < span.end) {
      const auto offset = static_cast<unsigned>(boundary - span.begin);
      atomicOr(&masks[offset / kTokens], 1U << (offset % kTokens));
    }
    if (__syncthreads_or(boundary >= span.end)) {
      return masks[static_cast<unsigned>(own - span.begin) / kTokens];
    }
  }
}

// The kernel's tensors, as matrices whose columns are Vectors: packs where aligned, else single elements.
template <class Vector, bool Reversed>
struct Shifter {
  const Vector* in;
  const Vector* carry_in;
  Vector* out;
  Vector* carry_out;
  int64_t columns, end_blocks;
  Divisor by_columns, by_length;
  Sequences sequences;

  // The threads after the last sequence validate the boundaries.
  __device__ void shift_ends(int64_t i) const {
    const int64_t extra = i - (sequences.count * columns);
    if (extra >= 0) {
      if (extra <= sequences.count && sequences.boundaries.data != nullptr) sequences.check(extra);
      return;
    }
    const Vector carried = carry_in != nullptr ? carry_in[i] : Vector{};
    const int64_t column = by_columns.remainder(i);
    const Range range = sequences.range(by_columns.quotient(i));
    const bool is_empty = range.begin >= range.end;
    const int64_t first = ((Reversed ? range.end - 1 : range.begin) * columns) + column;
    const int64_t last = ((Reversed ? range.begin : range.end - 1) * columns) + column;
    // Both loads are issued before the carry is used, so that their latencies overlap.
    const Vector first_vector = is_empty ? Vector{} : in[first];
    const Vector last_vector = is_empty ? Vector{} : in[last];
    if (carry_out != nullptr) carry_out[i] = is_empty ? carried : last_vector;
    if (out != nullptr && !is_empty) out[first] = minus(carried, first_vector);
  }

  // The loads are in flight while the thread looks for boundaries.
  __device__ void stream(int64_t first_of_block) const {
    const int64_t first = first_token(first_of_block + threadIdx.x);
    const int64_t offset = (first * columns) + by_columns.remainder(first_of_block + threadIdx.x);
    // Result i is the difference of window[i] and window[i + 1], unless a boundary lies between them.
    constexpr int kOwn = Reversed ? 0 : 1;
    Vector window[kTokens + 1];
#pragma unroll
    for (int i = 0; i <= kTokens; ++i) {
      const int64_t token = first + i - kOwn;
      window[i] = token >= 0 && token < sequences.tokens ? in[offset + ((i - kOwn) * columns)] : Vector{};
    }

    constexpr int kGap = 1 - kOwn;
    const Range span{first_token(first_of_block) + kGap,
                     first_token(first_of_block + kThreads - 1) + kTokens + kGap};
    const unsigned boundaries = sequences.boundaries.data == nullptr
                                    ? even_boundaries_from(first + kGap)
                                    : packed_boundaries_from(sequences, first + kGap, span);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (first + i >= sequences.tokens || (boundaries >> i & 1) != 0) continue;
      out[offset + (i * columns)] = minus(window[i + kGap], window[i + kOwn]);
    }
  }

  __device__ int64_t first_token(int64_t thread) const { return by_columns.quotient(thread) * kTokens; }

  __device__ unsigned even_boundaries_from(int64_t own) const {
    const int64_t length = sequences.even_length;
    unsigned mask = 0;
#pragma unroll 1
    for (int64_t i = length - 1 - by_length.remainder(own + length - 1); i < kTokens; i += length) {
      mask |= 1U << i;
    }
    return mask;
  }
};

template <class Vector, bool Reversed>
__global__ void __launch_bounds__(kThreads) shift_tokens(const Shifter<Vector, Reversed> shifter) {
  if (blockIdx.x < shifter.end_blocks) return shifter.shift_ends(thread_index());
  shifter.stream((blockIdx.x - shifter.end_blocks) * kThreads);
}

// Decoding: each sequence is one token, so all four tensors line up and time has no direction. Such a launch
// lasts a few microseconds, and the general kernel would add a tenth to that.
constexpr int kDecodeThreads = 128;
constexpr int kDecodeVectors = 4;

template <class Vector>
__global__ void __launch_bounds__(kDecodeThreads)
    shift_single_tokens(const Vector* in, const Vector* carry_in, Vector* out, Vector* carry_out,
                        int64_t count) {
  const int64_t first = (int64_t{blockIdx.x} * kDecodeThreads * kDecodeVectors) + threadIdx.x;
  Vector own[kDecodeVectors], carried[kDecodeVectors];
#pragma unroll
  for (int n = 0; n < kDecodeVectors; ++n) {
    const int64_t i = first + (n * kDecodeThreads);
    own[n] = i < count ? in[i] : Vector{};
    carried[n] = i < count && carry_in != nullptr ? carry_in[i] : Vector{};
  }
#pragma unroll
  for (int n = 0; n < kDecodeVectors; ++n) {
    const int64_t i = first + (n * kDecodeThreads);
    if (i < count && carry_out != nullptr) carry_out[i] = own[n];
    if (i < count && out != nullptr) out[i] = minus(carried[n], own[n]);
  }
}

template <class Vector, bool Reversed>
void launch_shift(Gpu device, const TokenShiftParams& params) {
  const Sequences& sequences = params.sequences;
  const bool packed = sequences.boundaries.data != nullptr;
  const auto columns = static_cast<int64_t>(params.width * element_size(params.dtype) / sizeof(Vector));
  const int64_t end_threads = (sequences.count * columns) + (packed ? sequences.count + 1 : 0);
  const int64_t stream_threads = params.out != nullptr ? divide_up(sequences.tokens, kTokens) * columns : 0;
  const Shifter<Vector, Reversed> shifter{.in = static_cast<const Vector*>(params.in),
                                          .carry_in = static_cast<const Vector*>(params.carry_in),
                                          .out = static_cast<Vector*>(params.out),
                                          .carry_out = static_cast<Vector*>(params.carry_out),
                                          .columns = columns,
                                          .end_blocks = divide_up(end_threads, kThreads),
                                          .by_columns = Divisor(std::max<int64_t>(columns, 1)),
                                          .by_length = Divisor(std::max<int64_t>(sequences.even_length, 1)),
                                          .sequences = sequences};
  if (!packed && sequences.even_length == 1) {
    const int64_t count = sequences.count * columns;
    return launch_grid(device, {divide_up(count, kDecodeThreads * kDecodeVectors), kDecodeThreads},
                       shift_single_tokens<Vector>, shifter.in, shifter.carry_in, shifter.out,
                       shifter.carry_out, count);
  }
  launch_grid(device, {shifter.end_blocks + divide_up(stream_threads, kThreads), kThreads},
              shift_tokens<Vector, Reversed>, shifter);
}

}  // namespace

void TokenShiftParams::run(Gpu device) const {
  visit_float(dtype, [&]<class T>() {
    const auto launch_with = [&]<class Vector>() {
      reversed ? launch_shift<Vector, true>(device, *this) : launch_shift<Vector, false>(device, *this);
    };
    const bool has_packs = width % Pack<T>::kCount == 0 && is_aligned(in) && is_aligned(carry_in) &&
                           is_aligned(out) && is_aligned(carry_out);
    if (has_packs && may_take_tuned_kernel()) {
      launch_with.template operator()<Pack<std::conditional_t<NarrowFloat<T>, Pair<T>, T>>>();
    } else {
      launch_with.template operator()<T>();
    }
  });
}

}  // namespace backreel::detail
