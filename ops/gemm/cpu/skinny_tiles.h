#pragma once

#include "ops/gemm/cpu/microkernel.h"

// The tiles of a skinny GEMM whose b is column-major: the dot products of a few rows of a with kColumns
// columns of b, over one block of K. A core must issue their instructions in the time that b takes to arrive,
// so each is laid out to need few. Every tile has:
//
//   add(a, term, b, offset)  adds the terms of 16 bytes of each column, which start at `term` in the packed a
//   add_to(totals)           adds the dot products to kSize totals
//   index_of(row, column)    says which of those is whose
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// How much of K is packed at once, and the distance between the packed rows of a.
constexpr int64_t kSkinnyK = 16 * kBlockK;
constexpr int64_t kSkinnyStride = kSkinnyK + kPackedPadding;

// Where each column starts.
template <class T>
using Streams = std::array<const char*, kLanes<Wide<T>>>;

// For bf16 and f16. Each 16 bytes of a sum hold the phases of one column, so nothing is transposed until the
// end.
template <class T, int Rows>
class PhaseTile {
  static constexpr int kBlock = kBlockLanes<float>;
  static_assert(kPhases<T> == kBlock);
  // Few rows need more vectors of b to hide the latency of an FMA.
  static constexpr int kVectors = Rows <= 2 ? 4 : 2;

 public:
  static constexpr int kColumns = kVectors * kVectorBytes / kBlockBytes;
  static constexpr int64_t kSize = divide_up(int64_t{Rows} * kVectors, kBlock) * kLanes<float>;

  static int64_t index_of(int64_t row, int64_t column) {
    const int64_t sum = (row * kVectors) + (column % kVectors);
    return (sum / kBlock * kLanes<float>)+(column / kVectors * kBlock) + (sum % kBlock);
  }

  [[gnu::always_inline]] void add(const float* a, int64_t term, const Streams<T>& b, int64_t offset) {
    // Either all of a's vectors stay in registers, or all of b's.
    constexpr int kAtOnce = Rows <= 2 ? 1 : kVectors;
#pragma GCC unroll 4
    for (int first = 0; first < kVectors; first += kAtOnce) {
      std::array<std::array<Floats, 2>, kAtOnce> terms;
#pragma GCC unroll 2
      for (int i = 0; i < kAtOnce; ++i) terms[i] = load_wide_blocks<T>(&b[first + i], kVectors, offset);
#pragma GCC unroll 2
      for (int64_t half = 0; half < 2; ++half) {
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          const auto factors = Floats(broadcast_block(a + (row * kSkinnyStride) + term + (half * kBlock)));
#pragma GCC unroll 2
          for (int i = 0; i < kAtOnce; ++i) {
            sums_[row][first + i] = multiply_add(factors, terms[i][half], sums_[row][first + i]);
          }
        }
      }
    }
  }

  [[gnu::always_inline]] void add_to(float* totals) {
#pragma GCC unroll 4
    for (int first = 0; first < Rows * kVectors; first += kBlock, totals += kLanes<float>) {
      std::array<Floats, kBlock> phases;
#pragma GCC unroll 4
      for (int i = 0; i < kBlock; ++i) {
        phases[i] = sums_[std::min((first + i) / kVectors, Rows - 1)][i % kVectors];
      }
      transpose_blocks<float>(phases);
      Floats total = load(totals);
#pragma GCC unroll 4
      for (int i = 0; i < kBlock; ++i) total += phases[i];
      store(totals, total);
    }
  }

 private:
  std::array<std::array<Floats, kVectors>, Rows> sums_{};
};

// Sixteen bytes of each column, in the order that transpose_blocks() takes to a column for each lane.
template <class T>
[[gnu::always_inline]] inline auto load_columns(const Streams<T>& b, int64_t offset) {
  std::array<Vector<T>, kBlockLanes<T>> blocks;
#pragma GCC unroll 4
  for (int i = 0; i < kBlockLanes<T>; ++i) blocks[i] = Vector<T>(load_blocks(&b[i], kBlockLanes<T>, offset));
  return blocks;
}

// For one row of f32 or f64. Each lane has a column.
template <class T>
class RowTile {
 public:
  static constexpr int kColumns = kLanes<T>;
  static constexpr int64_t kSize = kColumns;

  static int64_t index_of(int64_t /*row*/, int64_t column) { return column; }

  [[gnu::always_inline]] void add(const T* a, int64_t term, const Streams<T>& b, int64_t offset) {
    auto terms = load_columns<T>(b, offset);
    transpose_blocks<T>(terms);
#pragma GCC unroll 4
    for (int i = 0; i < kBlockLanes<T>; ++i) sum_ = multiply_add(broadcast(a[term + i]), terms[i], sum_);
  }

  [[gnu::always_inline]] void add_to(T* totals) { store(totals, load(totals) + sum_); }

 private:
  Vector<T> sum_{};
};

// For pairs of rows of f32 or f64, which are packed interleaved. Two neighbouring lanes have one column and
// a pair of rows. That takes as many shuffles as a transposition, and each broadcast of a serves two FMAs.
template <class T, int Rows>
class PairTile {
 public:
  static constexpr int kColumns = kLanes<T>;
  static constexpr int64_t kSize = int64_t{Rows} * kColumns;

  static int64_t index_of(int64_t row, int64_t column) {
    return (((row / 2 * 2) + (column % 2)) * kColumns) + (column / 2 * 2) + (row % 2);
  }

  [[gnu::always_inline]] void add(const T* a, int64_t term, const Streams<T>& b, int64_t offset) {
    add_from<0>(a + (2 * term), load_columns<T>(b, offset));
  }

  [[gnu::always_inline]] void add_to(T* totals) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i, totals += kColumns) store(totals, load(totals) + sums_[i / 2][i % 2]);
  }

 private:
  static constexpr int kBlock = kBlockLanes<T>;

  template <int Term>
  [[gnu::always_inline]] void add_from(const T* a, const std::array<Vector<T>, kBlock>& blocks) {
    constexpr auto kEachLane = std::make_integer_sequence<int, kColumns>();
    const Vector<T> even = doubled<Term>(blocks[0], blocks[kBlock - 2], kEachLane);
    const Vector<T> odd = doubled<Term>(blocks[1], blocks[kBlock - 1], kEachLane);
#pragma GCC unroll 4
    for (int pair = 0; pair < Rows / 2; ++pair) {
      const Vector<T> factors = broadcast_pair(a + (2 * ((pair * kSkinnyStride) + Term)));
      sums_[pair][0] = multiply_add(factors, even, sums_[pair][0]);
      sums_[pair][1] = multiply_add(factors, odd, sums_[pair][1]);
    }
    if constexpr (Term + 1 < kBlock) add_from<Term + 1>(a, blocks);
  }

  // Within each block: a term of `first` twice, and then, if there is room, that of `second`.
  template <int Term, int... Lane>
  static Vector<T> doubled(Vector<T> first, Vector<T> second, std::integer_sequence<int, Lane...> /*lanes*/) {
    return BACKREEL_SHUFFLE(first, second,
                            ((Lane % kBlock / 2 * kColumns) + (Lane / kBlock * kBlock) + Term)...);
  }

  static Vector<T> broadcast_pair(const T* from) {
    if constexpr (kBlock == 2) {
      return Vector<T>(broadcast_block(from));
    } else {
      uint64_t pair = 0;
      std::memcpy(&pair, from, sizeof pair);
      return Vector<T>(broadcast(pair));
    }
  }

  // For each pair of rows, the even columns and the odd ones.
  std::array<std::array<Vector<T>, 2>, Rows / 2> sums_{};
};

template <class T>
constexpr bool has_paired_rows(int64_t rows) {
  return !NarrowFloat<T> && rows > 1;
}

template <class T, int Rows>
using SkinnyTile = std::conditional_t<NarrowFloat<T>, PhaseTile<T, Rows>,
                                      std::conditional_t<Rows == 1, RowTile<T>, PairTile<T, Rows>>>;

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
