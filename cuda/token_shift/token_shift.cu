#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/ptx.cuh"
#include "ops/common/kernel_override.h"
#include "ops/token_shift/token_shift_params.h"

// One launch with two kinds of block. The first few take the ends of each sequence, where the caches come in
// and go out. The rest stream all other tokens, and need to know only which to leave alone. So no thread
// waits for a search before it can ask for its data.
namespace backreel::detail {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
// Tokens a streaming thread takes. All but one find their neighbour in its registers.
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

// The first boundary that is not before `position`, or one at most kThreads earlier. The whole block probes
// at once, so up to kThreads boundaries need no round, and their square needs one.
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

// Bit i says whether a boundary lies at own + i. The block's threads all ask within `span`.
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

// The kernel's tensors as matrices of Cells: 16-byte packs where they are aligned, else single elements.
template <class Cell, bool Reversed>
struct Shifter {
  const Cell* in;
  const Cell* carry_in;
  Cell* out;
  Cell* carry_out;
  int64_t columns, end_blocks;
  Divisor by_columns, by_length;
  Sequences sequences;

  // A thread takes one column of one sequence. Those left over check the boundaries.
  __device__ void shift_ends(int64_t i) const {
    const int64_t spare = i - (sequences.count * columns);
    if (spare >= 0) {
      if (spare <= sequences.count && sequences.boundaries.data != nullptr) sequences.check(spare);
      return;
    }
    const Cell carried = carry_in != nullptr ? carry_in[i] : Cell{};
    const int64_t column = by_columns.remainder(i);
    const Range range = sequences.range(by_columns.quotient(i));
    const bool is_empty = range.begin >= range.end;
    const int64_t first = ((Reversed ? range.end - 1 : range.begin) * columns) + column;
    const int64_t last = ((Reversed ? range.begin : range.end - 1) * columns) + column;
    // Both are asked for before the cache is used, so that the waits overlap.
    const Cell first_cell = is_empty ? Cell{} : in[first];
    const Cell last_cell = is_empty ? Cell{} : in[last];
    if (carry_out != nullptr) carry_out[i] = is_empty ? carried : last_cell;
    if (out != nullptr && !is_empty) out[first] = minus(carried, first_cell);
  }

  // A thread takes one column of kTokens tokens. Its loads are in flight while it looks for boundaries.
  __device__ void stream(int64_t first_of_block) const {
    const int64_t first = first_token(first_of_block + threadIdx.x);
    const int64_t offset = (first * columns) + by_columns.remainder(first_of_block + threadIdx.x);
    // Result i is the difference of window[i] and window[i + 1], unless a boundary lies between them.
    constexpr int kOwn = Reversed ? 0 : 1;
    Cell window[kTokens + 1];
#pragma unroll
    for (int i = 0; i <= kTokens; ++i) {
      const int64_t token = first + i - kOwn;
      window[i] = token >= 0 && token < sequences.tokens ? in[offset + ((i - kOwn) * columns)] : Cell{};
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

template <class Cell, bool Reversed>
__global__ void __launch_bounds__(kThreads) shift_tokens(const Shifter<Cell, Reversed> shifter) {
  if (blockIdx.x < shifter.end_blocks) return shifter.shift_ends(thread_index());
  shifter.stream((blockIdx.x - shifter.end_blocks) * kThreads);
}

// Decoding: each sequence is one token, so all four tensors line up and time has no direction. Such a launch
// lasts a few microseconds, and the general kernel would add a tenth to that.
constexpr int kDecodeThreads = 128;
constexpr int kDecodeCells = 4;

template <class Cell>
__global__ void __launch_bounds__(kDecodeThreads)
    shift_single_tokens(const Cell* in, const Cell* carry_in, Cell* out, Cell* carry_out, int64_t cells) {
  const int64_t first = (int64_t{blockIdx.x} * kDecodeThreads * kDecodeCells) + threadIdx.x;
  Cell own[kDecodeCells], carried[kDecodeCells];
#pragma unroll
  for (int n = 0; n < kDecodeCells; ++n) {
    const int64_t i = first + (n * kDecodeThreads);
    own[n] = i < cells ? in[i] : Cell{};
    carried[n] = i < cells && carry_in != nullptr ? carry_in[i] : Cell{};
  }
#pragma unroll
  for (int n = 0; n < kDecodeCells; ++n) {
    const int64_t i = first + (n * kDecodeThreads);
    if (i < cells && carry_out != nullptr) carry_out[i] = own[n];
    if (i < cells && out != nullptr) out[i] = minus(carried[n], own[n]);
  }
}

template <class Cell, bool Reversed>
void launch_shift(Gpu device, const TokenShiftParams& params) {
  const Sequences& sequences = params.sequences;
  const bool packed = sequences.boundaries.data != nullptr;
  const auto columns = static_cast<int64_t>(params.width * element_size(params.dtype) / sizeof(Cell));
  const int64_t end_threads = (sequences.count * columns) + (packed ? sequences.count + 1 : 0);
  const int64_t stream_threads = params.out != nullptr ? divide_up(sequences.tokens, kTokens) * columns : 0;
  const Shifter<Cell, Reversed> shifter{.in = static_cast<const Cell*>(params.in),
                                        .carry_in = static_cast<const Cell*>(params.carry_in),
                                        .out = static_cast<Cell*>(params.out),
                                        .carry_out = static_cast<Cell*>(params.carry_out),
                                        .columns = columns,
                                        .end_blocks = divide_up(end_threads, kThreads),
                                        .by_columns = Divisor(std::max<int64_t>(columns, 1)),
                                        .by_length = Divisor(std::max<int64_t>(sequences.even_length, 1)),
                                        .sequences = sequences};
  if (!packed && sequences.even_length == 1) {
    const int64_t cells = sequences.count * columns;
    return launch_grid(device, {divide_up(cells, kDecodeThreads * kDecodeCells), kDecodeThreads},
                       shift_single_tokens<Cell>, shifter.in, shifter.carry_in, shifter.out,
                       shifter.carry_out, cells);
  }
  launch_grid(device, {shifter.end_blocks + divide_up(stream_threads, kThreads), kThreads},
              shift_tokens<Cell, Reversed>, shifter);
}

}  // namespace

void TokenShiftParams::run(Gpu device) const {
  visit_float(dtype, [&]<class T>() {
    const auto launch_with = [&]<class Cell>() {
      reversed ? launch_shift<Cell, true>(device, *this) : launch_shift<Cell, false>(device, *this);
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
