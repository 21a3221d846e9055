#include "convert.h"
#include "kernel_choice.h"
#include "launch.cuh"
#include "pack.cuh"
#include "token_shift_kernel.h"
#include "visit_dtype.h"

namespace backreel::detail {
namespace {

using namespace gpu;

// Tokens a thread takes. All but one find their neighbour in its registers.
constexpr int kTokens = 4;

// The kernel's tensors as matrices of Cells: 16-byte packs where they are aligned, else single elements.
template <class Cell, bool Reversed>
struct Shifter {
  Sequences sequences;
  int64_t columns;
  const Cell* in;
  const Cell* carry_in;
  Cell* out;
  Cell* carry_out;

  __device__ Cell carried(int64_t sequence, int64_t column) const {
    return carry_in == nullptr ? Cell{} : carry_in[(sequence * columns) + column];
  }

  __device__ Cell token_or_zero(int64_t token, int64_t column) const {
    return token >= 0 && token < sequences.tokens ? in[(token * columns) + column] : Cell{};
  }

  // Every load is issued before any is used, so the search for the sequence hides behind them.
  __device__ void shift(int64_t first, int64_t column) const {
    constexpr int kOwn = Reversed ? 0 : 1;
    Cell window[kTokens + 1];
#pragma unroll
    for (int i = 0; i <= kTokens; ++i) window[i] = token_or_zero(first + i - kOwn, column);

    const auto count = static_cast<int>(std::min<int64_t>(sequences.tokens - first, kTokens));
    Cell carries[kTokens];
    bool at_edge[kTokens];
    int64_t sequence = 0;
    Range range{0, 0};
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (i < count && first + i >= range.end) {
        sequence = sequences.containing(first + i, sequence);
        range = sequences.range(sequence);
      }
      at_edge[i] = i < count && first + i == (Reversed ? range.end - 1 : range.begin);
      if (at_edge[i]) carries[i] = carried(sequence, column);
    }

#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (i >= count) break;
      const Cell before = at_edge[i] ? carries[i] : window[i + 1 - kOwn];
      out[((first + i) * columns) + column] = difference(before, window[i + kOwn]);
    }
  }

  __device__ void carry(int64_t sequence, int64_t column) const {
    const Range range = sequences.range(sequence);
    const int64_t last = Reversed ? range.begin : range.end - 1;
    carry_out[(sequence * columns) + column] =
        range.begin < range.end ? in[(last * columns) + column] : carried(sequence, column);
  }

  template <class T, int Count>
  static __device__ Cell difference(Pack<T, Count> a, Pack<T, Count> b) {
#pragma unroll
    for (int i = 0; i < Count; ++i) a[i] = convert<T>(widen(a[i]) - widen(b[i]));
    return a;
  }
};

// The first `side_blocks` check the boundaries and write the new cache; the rest shift tokens.
template <class Cell, bool Reversed>
__global__ void __launch_bounds__(kBlockThreads)
    shift_tokens(const Shifter<Cell, Reversed> shifter, int64_t side_blocks) {
  const Sequences& sequences = shifter.sequences;
  const int64_t columns = shifter.columns;
  if (blockIdx.x < side_blocks) {
    const int64_t i = thread_index();
    if (shifter.carry_out != nullptr && i < sequences.count * columns)
      shifter.carry(i / columns, i % columns);
    if (sequences.boundaries.data != nullptr && i <= sequences.count) sequences.check(i);
    return;
  }
  const int64_t i = thread_index() - (side_blocks * kBlockThreads);
  const int64_t first = i / columns * kTokens;
  if (first < sequences.tokens) shifter.shift(first, i % columns);
}

template <class Cell, bool Reversed>
void launch_shift(Gpu device, const TokenShiftKernel& kernel) {
  const Sequences& sequences = kernel.sequences;
  const int64_t columns = kernel.width / Cell::kCount;
  const Shifter<Cell, Reversed> shifter{sequences,
                                        columns,
                                        static_cast<const Cell*>(kernel.in),
                                        static_cast<const Cell*>(kernel.carry_in),
                                        static_cast<Cell*>(kernel.out),
                                        static_cast<Cell*>(kernel.carry_out)};
  const int64_t checks = sequences.boundaries.data != nullptr ? sequences.count + 1 : 0;
  const int64_t carries = kernel.carry_out != nullptr ? sequences.count * columns : 0;
  const int64_t shifts = kernel.out != nullptr ? divide_up(sequences.tokens, kTokens) * columns : 0;
  const int64_t side_blocks = divide_up(std::max(checks, carries), kBlockThreads);
  launch_grid(device, {side_blocks + divide_up(shifts, kBlockThreads)}, shift_tokens<Cell, Reversed>, shifter,
              side_blocks);
}

}  // namespace

void TokenShiftKernel::run(Gpu device) const {
  visit_float(dtype, [&]<class T>() {
    const auto launch_with = [&]<class Cell>() {
      reversed ? launch_shift<Cell, true>(device, *this) : launch_shift<Cell, false>(device, *this);
    };
    const bool has_packs = width % Pack<T>::kCount == 0 && is_aligned(in) && is_aligned(carry_in) &&
                           is_aligned(out) && is_aligned(carry_out);
    if (has_packs && takes_tuned_kernel(true)) {
      launch_with.template operator()<Pack<T>>();
    } else {
      launch_with.template operator()<Pack<T, 1>>();
    }
  });
}

}  // namespace backreel::detail
