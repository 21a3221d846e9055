#pragma once

#include "core/cpu/scratch.h"
#include "ops/gemm/cpu/microkernel.h"
#include "ops/gemm/cpu/packing.h"

// Skinny GEMMs, of a few rows, which read a column-major b in place, as decoding reads weights [out, in].
// Each lane works through a run of columns of its own, so b is read as a few long streams. The hardware
// prefetcher follows those, and keeps more lines in flight than software prefetches can.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Unrolling gains portable code little, and its conversions are long.
constexpr int kUnrolledSteps = kVectorBytes > kBlockBytes ? 4 : 1;

// Where each lane's column starts.
template <class T>
using Streams = std::array<const char*, kLanes<Wide<T>>>;

// The dot products of a few rows of a with the lanes' columns, over one block of K.
template <class T, int Rows>
class DotProducts {
 public:
  using W = Wide<T>;

  // Adds the terms of 16 bytes of each column.
  [[gnu::always_inline]] void add(const W* a, int64_t a_stride, const Streams<T>& b, int64_t offset) {
    if constexpr (NarrowFloat<T>) {
      static_assert(kPhases<T> == kBlock);
      // Each 16 bytes of a sum hold the phases of one column, so nothing is transposed until the end.
#pragma GCC unroll 4
      for (int i = 0; i < kBlock; ++i) {
        const auto [first, second] = load_wide_blocks<T>(&b[i], kBlock, offset);
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          const W* factors = a + (row * a_stride);
          Floats& sum = sums_[row][i];
          sum = multiply_add(Floats(broadcast_block(factors)), first, sum);
          sum = multiply_add(Floats(broadcast_block(factors + kBlock)), second, sum);
        }
      }
    } else {
      std::array<Vector<W>, kBlock> terms;
#pragma GCC unroll 4
      for (int i = 0; i < kBlock; ++i) terms[i] = Vector<W>(load_blocks(&b[i], kBlock, offset));
      transpose_blocks<W>(terms);
#pragma GCC unroll 4
      for (int i = 0; i < kBlock; ++i) {
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          sums_[row][0] = multiply_add(broadcast(a[(row * a_stride) + i]), terms[i], sums_[row][0]);
        }
      }
    }
  }

  // `totals` has a vector for each row.
  [[gnu::always_inline]] void add_to(W* totals) {
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row, totals += kLanes<W>) {
      if constexpr (NarrowFloat<T>) transpose_blocks<W>(sums_[row]);
      Vector<W> total = load(totals);
#pragma GCC unroll 4
      for (int phase = 0; phase < kPhases<T>; ++phase) total += sums_[row][phase];
      store(totals, total);
    }
  }

 private:
  static constexpr int kBlock = kBlockLanes<W>;

  std::array<std::array<Vector<W>, kPhases<T>>, Rows> sums_{};
};

// One column of b for each lane. At a step, lane i has column i * run + step.
template <class T>
class ColumnStreams {
 public:
  using W = Wide<T>;

  ColumnStreams(Submatrix<T> b, int64_t run) : b_(b), run_(run) {
    for (int lane = 0; lane < kLanes<W>; ++lane) tails_[lane] = padded_tails_[lane].data();
  }

  // Lanes that have run out of columns repeat the last.
  void move_to(int64_t step) {
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes<W>; ++lane) {
      const int64_t column = std::min((lane * run_) + step, b_.columns - 1);
      columns_[lane] = reinterpret_cast<const char*>(b_.first + (column * b_.stride));
    }
    for (int64_t i = b_.rows / kStep * kStep; i < b_.rows; ++i) {
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes<W>; ++lane) {
        std::memcpy(&padded_tails_[lane][i % kStep * sizeof(T)], columns_[lane] + (i * sizeof(T)), sizeof(T));
      }
    }
  }

  // totals += `Rows` rows of a times the columns, over one block of K. `a` is filled up with 0 to 16 bytes of
  // b.
  // It prefetches `lead` bytes ahead.
  template <int Rows>
  [[gnu::noinline]] void multiply(const W* a, int64_t a_stride, Range k_block, int64_t lead,
                                  W* totals) const {
    DotProducts<T, Rows> products;
    int64_t i = k_block.begin;
#pragma GCC unroll 1
    for (; i + (kLineSteps * kStep) <= k_block.end; i += kLineSteps * kStep) {
#pragma GCC unroll kUnrolledSteps
      for (int step = 0; step < kLineSteps; ++step) {
#pragma GCC unroll 4
        for (int lane = step; lane < kLanes<W>; lane += kLineSteps) {
          prefetch_line(reinterpret_cast<uintptr_t>(columns_[lane]) + (i * sizeof(T)) + lead);
        }
        products.add(a + i + (step * kStep), a_stride, columns_, (i + (step * kStep)) * sizeof(T));
      }
    }
#pragma GCC unroll 1
    for (; i + kStep <= k_block.end; i += kStep) products.add(a + i, a_stride, columns_, i * sizeof(T));
    if (i < k_block.end) products.add(a + i, a_stride, tails_, 0);
    products.add_to(totals);
  }

 private:
  static constexpr int64_t kStep = kBlockLanes<T>;
  static constexpr int kLineSteps = Prefetcher::kLineBytes / kBlockBytes;

  Submatrix<T> b_;
  int64_t run_;
  Streams<T> columns_, tails_;
  std::array<std::array<char, kBlockBytes>, kLanes<W>> padded_tails_{};
};

// How many of b's columns each lane takes.
template <class T>
int64_t run_of_columns(Submatrix<T> b) {
  constexpr int64_t kCacheWays = 8;
  constexpr int64_t kWayBytes = 4096;
  const int64_t run = divide_up(b.columns, kLanes<Wide<T>>);
  const bool overfills_a_set = kLanes<Wide<T>> > kCacheWays && run * b.stride * sizeof(T) % kWayBytes == 0;
  return overfills_a_set ? run | 1 : run;
}

// Puts the lanes' results in the order of their columns. Each step's vector is `stride` after the last.
template <class W>
void join_runs(const W* sums, int64_t stride, int64_t run, int64_t columns, W* to) {
  for (int64_t column = 0; column < columns; ++sums) {
    for (int64_t step = 0; step < run && column < columns; ++step) to[column++] = sums[step * stride];
  }
}

// totals = a times b. Rows of `totals` are dense.
template <class T>
[[gnu::noinline]] void skinny_by_columns(Submatrix<T> a, Submatrix<T> b, Panels<Wide<T>> totals) {
  using W = Wide<T>;
  constexpr int64_t kSide = kLanes<W>;
  constexpr int kRowsAtOnce = NarrowFloat<T> ? 2 : 4;
  constexpr int64_t kMaxPackedK = 16 * kBlockK;
  // The hardware prefetcher stops at the end of each page. A much longer lead than this disturbs it.
  constexpr int64_t kLeadBytes = 256;
  const int64_t run = run_of_columns(b);
  const int64_t a_stride = round_up(std::min(a.columns, kMaxPackedK), kBlockK) + kPackedPadding;
  // A last row that is alone needs no others.
  const int64_t rows = a.rows % kRowsAtOnce == 1 ? a.rows : round_up(a.rows, kRowsAtOnce);
  const int64_t bytes_per_row = kBlockK * sizeof(T) / rows;
  Scratch scratch;
  W* const packed = scratch.take<W>(round_up(rows, kSide) * a_stride);
  W* const sums = scratch.take<W>(run * rows * kSide);
  std::fill_n(sums, run * rows * kSide, W{0});

  for (int64_t done = 0; done < b.rows; done += kMaxPackedK) {
    const int64_t k = std::min(kMaxPackedK, b.rows - done);
    for (int64_t row = 0; row < rows; ++row) {
      W* const to = packed + (row * a_stride);
      std::fill(row < a.rows ? to + k : to, to + k + kBlockLanes<T>, W{0});
    }
    pack(a.columns_from(done, k), {packed, a_stride, Panels<W>::kWidth});
    ColumnStreams<T> streams({b.first + done, b.stride, true, k, b.columns}, run);
    for (int64_t step = 0; step < run; ++step) {
      streams.move_to(step);
      for (int64_t first = 0; first < k; first += kBlockK) {
        const Range k_block{first, std::min(k, first + kBlockK)};
        for (int64_t row = 0; row < rows; row += kRowsAtOnce) {
          const W* factors = packed + (row * a_stride);
          W* const to = sums + (((step * rows) + row) * kSide);
          // Each pass over a block fetches its share of the next.
          const int64_t lead = kLeadBytes + (row * bytes_per_row);
          if (row + 1 == rows) {
            streams.template multiply<1>(factors, a_stride, k_block, lead, to);
          } else {
            streams.template multiply<kRowsAtOnce>(factors, a_stride, k_block, lead, to);
          }
        }
      }
    }
  }
  for (int64_t row = 0; row < a.rows; ++row) {
    join_runs(sums + (row * kSide), rows * kSide, run, b.columns, totals.at(row, 0));
  }
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
