#pragma once

#include "core/cpu/scratch.h"
#include "ops/gemm/cpu/packing.h"
#include "ops/gemm/cpu/skinny_tiles.h"

// Skinny GEMMs, of a few rows, which read a column-major b in place, as decoding reads weights [out, in].
// Each column of a tile works through a run of b's columns, so b is read as a few long streams. The hardware
// prefetcher follows those, and keeps more lines in flight than software prefetches can.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Unrolling gains portable code little, and its conversions are long.
constexpr int kUnrolledSteps = kVectorBytes > kBlockBytes ? 4 : 1;

// At a step, stream i has column i * run + step of b.
template <class T>
class ColumnStreams {
 public:
  using W = Wide<T>;

  ColumnStreams(Submatrix<T> b, int64_t count, int64_t run) : b_(b), count_(count), run_(run) {
    for (int stream = 0; stream < kLanes<W>; ++stream) tails_[stream] = padded_tails_[stream].data();
  }

  // Streams that have run out of columns repeat the last.
  void move_to(int64_t step) {
    for (int stream = 0; stream < count_; ++stream) {
      const int64_t column = std::min((stream * run_) + step, b_.columns - 1);
      columns_[stream] = reinterpret_cast<const char*>(b_.first + (column * b_.stride));
    }
    for (int64_t i = b_.rows / kStep * kStep; i < b_.rows; ++i) {
      for (int stream = 0; stream < count_; ++stream) {
        std::memcpy(&padded_tails_[stream][i % kStep * sizeof(T)], columns_[stream] + (i * sizeof(T)),
                    sizeof(T));
      }
    }
  }

  // totals += a tile's rows of a times the columns, over one block of K. `a` is filled up with 0 to 16 bytes
  // of b. It prefetches `lead` bytes ahead.
  template <class Tile>
  [[gnu::noinline]] void multiply(const W* a, Range k_block, int64_t lead, W* totals) const {
    Tile tile;
    int64_t i = k_block.begin;
#pragma GCC unroll 1
    for (; i + (kLineSteps * kStep) <= k_block.end; i += kLineSteps * kStep) {
      // NOLINTNEXTLINE(misc-const-correctness): the asm writes it.
      int64_t ahead = (i * sizeof(T)) + lead;
      asm("" : "+r"(ahead));  // Or GCC keeps a second pointer for each stream, and runs out of registers.
#pragma GCC unroll kUnrolledSteps
      for (int step = 0; step < kLineSteps; ++step) {
#pragma GCC unroll 4
        for (int stream = step; stream < Tile::kColumns; stream += kLineSteps) {
          prefetch_line(reinterpret_cast<uintptr_t>(columns_[stream]) + ahead);
        }
        tile.add(a, i + (step * kStep), columns_, (i + (step * kStep)) * sizeof(T));
      }
    }
#pragma GCC unroll 1
    for (; i < k_block.end; i += kStep) {
      const bool is_whole = i + kStep <= k_block.end;
      tile.add(a, i, is_whole ? columns_ : tails_, is_whole ? i * sizeof(T) : 0);
    }
    tile.add_to(totals);
  }

 private:
  static constexpr int64_t kStep = kBlockLanes<T>;
  static constexpr int kLineSteps = Prefetcher::kLineBytes / kBlockBytes;

  Submatrix<T> b_;
  int64_t count_, run_;
  Streams<T> columns_{}, tails_;
  std::array<std::array<char, kBlockBytes>, kLanes<W>> padded_tails_{};
};

// A tile's shape and its functions.
template <class T>
struct SkinnyKernel {
  int64_t rows, columns, size;
  int64_t (*index_of)(int64_t row, int64_t column);
  void (ColumnStreams<T>::*multiply)(const Wide<T>* a, Range k_block, int64_t lead, Wide<T>* totals) const;

  // The kernel that covers so many rows in the fewest passes over b.
  static SkinnyKernel for_rows(int64_t rows) {
    return at_least<1>(divide_up(rows, divide_up(rows, kMaxRows)));
  }

 private:
  // More would not fit in 16 registers.
  static constexpr int kMaxRows = NarrowFloat<T> ? 5 : 8;

  template <int Rows>
  static SkinnyKernel at_least(int64_t rows) {
    if constexpr (Rows < kMaxRows) {
      if (rows > Rows) return at_least<Rows + (has_paired_rows<T>(Rows) ? 2 : 1)>(rows);
    }
    using Tile = SkinnyTile<T, Rows>;
    return {Rows, Tile::kColumns, Tile::kSize, Tile::index_of, &ColumnStreams<T>::template multiply<Tile>};
  }
};

// How many of b's columns each stream takes.
template <class T>
int64_t run_of_columns(Submatrix<T> b, int64_t streams) {
  constexpr int64_t kCacheWays = 8;
  constexpr int64_t kWayBytes = 4096;
  const int64_t run = divide_up(b.columns, streams);
  const bool overfills_a_set = streams > kCacheWays && run * b.stride * sizeof(T) % kWayBytes == 0;
  return overfills_a_set ? run | 1 : run;
}

// Packs `rows` rows as the tiles read them. Those beyond a's own are 0, or in pairs repeat its last.
template <class T>
void pack_skinny(Submatrix<T> a, int64_t rows, Wide<T>* packed) {
  using W = Wide<T>;
  const int64_t length = round_up(a.columns, kBlockLanes<T>);
  if (!has_paired_rows<T>(rows)) {
    for (int64_t row = 0; row < rows; ++row) {
      W* const to = packed + (row * kSkinnyStride);
      std::fill(row < a.rows ? to + a.columns : to, to + length, W{0});
    }
    return pack(a, {packed, kSkinnyStride, Panels<W>::kWidth});
  }
  const int64_t step = a.column_major ? a.stride : 1;
  for (int64_t row = 0; row < rows; row += 2, packed += 2 * kSkinnyStride) {
    const T* const first = a.at(std::min(row, a.rows - 1), 0);
    const T* const second = a.at(std::min(row + 1, a.rows - 1), 0);
    for (int64_t i = 0; i < a.columns; ++i) {
      packed[2 * i] = widen(first[i * step]);
      packed[(2 * i) + 1] = widen(second[i * step]);
    }
    std::fill(packed + (2 * a.columns), packed + (2 * length), W{0});
  }
}

// totals = a times b. Rows of `totals` are dense.
template <class T>
[[gnu::noinline]] void skinny_by_columns(Submatrix<T> a, Submatrix<T> b, Panels<Wide<T>> totals) {
  using W = Wide<T>;
  // The hardware prefetcher stops at the end of each page. A much longer lead than this disturbs it.
  constexpr int64_t kLeadBytes = 256;
  const auto kernel = SkinnyKernel<T>::for_rows(a.rows);
  const int64_t passes = divide_up(a.rows, kernel.rows);
  const int64_t rows = passes * kernel.rows;
  const int64_t run = run_of_columns(b, kernel.columns);
  const int64_t step_size = passes * kernel.size;
  const int64_t bytes_per_pass = kBlockK * sizeof(T) / passes;
  Scratch scratch;
  W* const packed = scratch.take<W>(round_up(rows, kLanes<W>) * kSkinnyStride);
  W* const sums = scratch.take<W>(run * step_size);
  std::fill_n(sums, run * step_size, W{0});

  for (int64_t done = 0; done < b.rows; done += kSkinnyK) {
    const int64_t k = std::min(kSkinnyK, b.rows - done);
    pack_skinny(a.columns_from(done, k), rows, packed);
    ColumnStreams<T> streams({b.first + done, b.stride, true, k, b.columns}, kernel.columns, run);
    for (int64_t step = 0; step < run; ++step) {
      streams.move_to(step);
      for (int64_t first = 0; first < k; first += kBlockK) {
        const Range k_block{first, std::min(k, first + kBlockK)};
        for (int64_t pass = 0; pass < passes; ++pass) {
          const W* const factors = packed + (pass * kernel.rows * kSkinnyStride);
          W* const to = sums + (step * step_size) + (pass * kernel.size);
          // Each pass over a block fetches its share of the next.
          (streams.*kernel.multiply)(factors, k_block, kLeadBytes + (pass * bytes_per_pass), to);
        }
      }
    }
  }
  for (int64_t row = 0; row < a.rows; ++row) {
    const W* const of_pass = sums + (row / kernel.rows * kernel.size);
    W* const to = totals.at(row, 0);
    for (int64_t stream = 0, column = 0; column < b.columns; ++stream) {
      const W* const from = of_pass + kernel.index_of(row % kernel.rows, stream);
      for (int64_t step = 0; step < run && column < b.columns; ++step) to[column++] = from[step * step_size];
    }
  }
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
