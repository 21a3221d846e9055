#include "core/cpu/scratch.h"
#include "core/kernels/visit_dtype.h"
#include "ops/gemm/cpu/epilogue.h"
#include "ops/gemm/cpu/microkernel.h"
#include "ops/gemm/cpu/packing.h"
#include "ops/gemm/cpu/plan.h"
#include "ops/gemm/cpu/skinny.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {
namespace {

// One thread's work on a plan. A stretch of a block's columns of b is packed to stay in the second-level
// cache, and a strip of a, one tile high, passes over it from the first level.
template <class T>
class Multiplier {
 public:
  explicit Multiplier(const ProductPlan& plan) : plan_(plan), products_(plan.products()) {}

  void run(Tasks& tasks) {
    ProductPlan::Walk walk(plan_, tasks);
    while (const std::optional<Block> block = walk.next()) {
      upcoming_ = walk.upcoming();
      ProductPlan::is_thin(block->product) ? multiply_thin_block(*block) : multiply_block(*block);
    }
    if (plan_.streams()) finish_streaming();
  }

 private:
  using W = Wide<T>;
  static constexpr int64_t kWidth = Panels<W>::kWidth;
  static constexpr int64_t kMaxColumns = ProductPlan::kMaxColumnBytes / sizeof(W);
  // Whole tiles, and whole squares to transpose.
  static constexpr int64_t kPackedRows = 48;
  static_assert(kPackedRows % kTileRows == 0 && kPackedRows % kLanes<W> == 0);
  static_assert(ProductPlan::kTaskRows % kTileRows == 0 && ProductPlan::kColumnStep % kWidth == 0);

  static Range stretch_at(const Block& block, int64_t done) {
    return {done, std::min(block.product.k, done + kStretch)};
  }

  Patch<T> a_of(const Block& block, int64_t row, Range stretch) const {
    const Range rows{row, std::min(block.rows.end, row + kPackedRows)};
    return Patch<T>::of(products_.a, block.product.a_offset, rows, stretch);
  }

  Patch<T> b_of(const Block& block, Range stretch) const {
    return Patch<T>::of(products_.b, block.product.b_offset, stretch, block.columns);
  }

  Patch<T> a_after(const Block& block, int64_t row, Range stretch) const {
    if (row + kPackedRows < block.rows.end) return a_of(block, row + kPackedRows, stretch);
    if (stretch.end < block.product.k) return a_of(block, block.rows.begin, stretch_at(block, stretch.end));
    return upcoming_ ? a_of(*upcoming_, upcoming_->rows.begin, stretch_at(*upcoming_, 0)) : Patch<T>{};
  }

  Patch<T> b_after(const Block& block, Range stretch) const {
    if (stretch.end < block.product.k) return b_of(block, stretch_at(block, stretch.end));
    return upcoming_ ? b_of(*upcoming_, stretch_at(*upcoming_, 0)) : Patch<T>{};
  }

  void write(const Block& block, Range rows, Panels<W> sums) const {
    if (products_.out_dtype == products_.dtype) return Output<T>(plan_, block, rows).write(sums);
    Output<W>(plan_, block, rows).write(sums);
  }

  Lookahead output_lookahead(const Block& block, Range rows) const {
    if (products_.out_dtype == products_.dtype) return Output<T>(plan_, block, rows).lookahead();
    return Output<W>(plan_, block, rows).lookahead();
  }

  void multiply_block(const Block& block) {
    int64_t done = 0;
    do {  // A product of depth 0 still writes its zeros.
      const Range stretch = stretch_at(block, done);
      const Patch<T> b = b_of(block, stretch);
      // A line apart, panels do not compete for the same sets of the cache while they are filled.
      const int64_t panel_rows = 1 + (kLanes<W> * divide_up(b.rows, kLanes<W>));
      const Panels<W> packed_b{b_, kWidth, panel_rows * kWidth};
      if (std::exchange(in_b_, b) != b) pack(b, packed_b);
      multiply_stretch(block, stretch, packed_b);
      done = stretch.end;
    } while (done < block.product.k);
  }

  void multiply_stretch(const Block& block, Range stretch, Panels<W> b) {
    const int64_t columns = block.columns.size();
    const int64_t panels = divide_up(columns, kWidth);
    const bool is_last = stretch.end == block.product.k;
    const bool is_only = is_last && stretch.begin == 0;
    const Patch<T> next_b = b_after(block, stretch);
    Lookahead b_ahead = next_b == in_b_ ? Lookahead() : next_b.lookahead();
    const int64_t b_lines = b_ahead.lines_per_step(panels * divide_up(block.rows.size(), kTileRows));

    for (int64_t first_row = block.rows.begin; first_row < block.rows.end; first_row += kPackedRows) {
      const int64_t end_row = std::min(block.rows.end, first_row + kPackedRows);
      pack(a_of(block, first_row, stretch), {a_, kPackedStride, kWidth});
      // Tiles at the edge read on, and whatever lay there could be subnormal, which is slow.
      for (int64_t row = end_row - first_row; row % (kTileRows / 3) != 0; ++row) {
        std::fill_n(a_ + (row * kPackedStride), stretch.size(), W{0});
      }
      Lookahead a_ahead = a_after(block, first_row, stretch).lookahead();
      const int64_t a_lines = a_ahead.lines_per_step(panels * divide_up(end_row - first_row, kTileRows));

      for (int64_t row = first_row; row < end_row; row += kTileRows) {
        const Range rows{row, std::min(end_row, row + kTileRows)};
        const Panels<W> sums{sums_ + (is_only ? 0 : (row - block.rows.begin) * panels * kWidth), kWidth,
                             kTileRows * kWidth};
        const W* a = a_ + ((row - first_row) * kPackedStride);
        Lookahead out_ahead = is_last ? output_lookahead(block, rows) : Lookahead();
        const int64_t out_lines = out_ahead.lines_per_step(panels);
        for (int64_t column = 0; column < columns; column += kWidth) {
          a_ahead.fetch(a_lines);
          b_ahead.fetch(b_lines);
          out_ahead.fetch(out_lines);
          tile_loop<W>(rows.size(), columns - column)(a, b.at(0, column), stretch.size(), sums.at(0, column),
                                                      stretch.begin > 0);
        }
        if (is_last) write(block, rows, sums);
      }
    }
  }

  void multiply_thin_block(const Block& block) {
    const int64_t rows = block.rows.size();
    const int64_t width = divide_up(block.columns.size(), kLanes<W>) * kLanes<W>;
    const Panels<W> totals{sums_, width, kWidth};
    const Panels<W> sums{sums_ + (rows * width), width, kWidth};
    std::fill_n(totals.first, rows * width, W{0});
    // By columns, a block of b is one run of memory, and the next block is fetched. By rows, the next rows
    // are.
    Lookahead ahead;
    if (products_.b.column_major && upcoming_) {
      ahead = b_of(*upcoming_, {0, upcoming_->product.k}).lookahead();
    }
    for (int64_t done = 0; done < block.product.k; done += kStretch) {
      const Range stretch = stretch_at(block, done);
      pack(a_of(block, block.rows.begin, stretch), {a_, kPackedStride, kWidth});
      if (!products_.b.column_major) {
        ahead = b_of(block, {std::min(done + (2 * kLanes<W>), block.product.k), block.product.k}).lookahead();
      }
      multiply_thin(a_, rows, b_of(block, stretch), sums, ahead);
      for (int64_t i = 0; i < rows * width; i += kLanes<W>) {
        store(totals.first + i, load(totals.first + i) + load(sums.first + i));
      }
    }
    write(block, block.rows, totals);
  }

  const ProductPlan& plan_;
  const Products& products_;
  std::optional<Block> upcoming_;
  Scratch scratch_;
  W* a_ = scratch_.take<W>(kPackedRows * kPackedStride);
  W* b_ = scratch_.take<W>((kStretch + 1) * kMaxColumns);
  W* sums_ = scratch_.take<W>(ProductPlan::kMaxRows * kMaxColumns);
  Patch<T> in_b_;
};

}  // namespace
}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

namespace backreel::detail::cpu {

void multiply(ThisLevel /*level*/, const ProductPlan& plan, Tasks& tasks) {
  visit_float(plan.products().dtype, [&]<class T>() { BACKREEL_LEVEL::Multiplier<T>(plan).run(tasks); });
}

}  // namespace backreel::detail::cpu
