#include "core/cpu/scratch.h"
#include "core/kernels/visit_dtype.h"
#include "ops/gemm/cpu/epilogue.h"
#include "ops/gemm/cpu/microkernel.h"
#include "ops/gemm/cpu/packing.h"
#include "ops/gemm/cpu/plan.h"
#include "ops/gemm/cpu/skinny_columns.h"
#include "ops/gemm/cpu/skinny_rows.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {
namespace {

// The CPU's GEMM, blocked as in BLIS: one thread's work on a plan. For each block of K, a block's columns of
// `b` are packed to stay in L2, and micro-panels of `a` pass over them from L1.
template <class T>
class GemmWorker {
 public:
  explicit GemmWorker(const GemmPlan& plan) : plan_(plan), batch_(plan.batch()) {}

  void run(Tasks& tasks) {
    GemmPlan::Cursor cursor(plan_, tasks);
    while (const std::optional<Block> block = cursor.next()) {
      if (plan_.is_skinny(block->problem)) {
        skinny_block(*block);
      } else {
        upcoming_ = cursor.upcoming();
        gemm_block(*block);
      }
    }
    if (plan_.is_non_temporal()) finish_streaming();
  }

 private:
  using W = Wide<T>;
  static constexpr int64_t kWidth = Panels<W>::kWidth;
  static constexpr int64_t kMaxColumns = GemmPlan::kMaxColumnBytes / sizeof(W);
  // Whole tiles, and whole squares to transpose.
  static constexpr int64_t kPackedRows = 48;
  static_assert(kPackedRows % kTileRows == 0 && kPackedRows % kLanes<W> == 0);
  static_assert(GemmPlan::kTaskRows % kTileRows == 0 && GemmPlan::kColumnStep % kWidth == 0);

  static int64_t padded(int64_t count) { return round_up(count, kLanes<W>); }

  static Range k_block_at(const Block& block, int64_t done) {
    return {done, std::min(block.problem.k, done + kBlockK)};
  }

  Submatrix<T> a_of(const Block& block, int64_t row, Range k_block) const {
    const Range rows{row, std::min(block.rows.end, row + kPackedRows)};
    return Submatrix<T>::of(batch_.a, block.problem.a_offset, rows, k_block);
  }

  Submatrix<T> b_of(const Block& block, Range k_block) const {
    return Submatrix<T>::of(batch_.b, block.problem.b_offset, k_block, block.columns);
  }

  Submatrix<T> a_after(const Block& block, int64_t row, Range k_block) const {
    if (row + kPackedRows < block.rows.end) return a_of(block, row + kPackedRows, k_block);
    if (k_block.end < block.problem.k) return a_of(block, block.rows.begin, k_block_at(block, k_block.end));
    return upcoming_ ? a_of(*upcoming_, upcoming_->rows.begin, k_block_at(*upcoming_, 0)) : Submatrix<T>{};
  }

  Submatrix<T> b_after(const Block& block, Range k_block) const {
    if (k_block.end < block.problem.k) return b_of(block, k_block_at(block, k_block.end));
    return upcoming_ ? b_of(*upcoming_, k_block_at(*upcoming_, 0)) : Submatrix<T>{};
  }

  void write(const Block& block, Range rows, Panels<W> accumulator) const {
    if (batch_.out_dtype == batch_.dtype) return Epilogue<T>(plan_, block, rows).write(accumulator);
    Epilogue<W>(plan_, block, rows).write(accumulator);
  }

  Prefetcher output_prefetcher(const Block& block, Range rows) const {
    if (batch_.out_dtype == batch_.dtype) return Epilogue<T>(plan_, block, rows).prefetcher();
    return Epilogue<W>(plan_, block, rows).prefetcher();
  }

  void gemm_block(const Block& block) {
    int64_t done = 0;
    do {  // A GEMM with K = 0 still writes its zeros.
      const Range k_block = k_block_at(block, done);
      const Submatrix<T> b = b_of(block, k_block);
      // Each panel has one more row, which avoids conflicts between cache sets.
      const Panels<W> packed_b{b_, kWidth, (padded(b.rows) + 1) * kWidth};
      if (std::exchange(packed_from_, b) != b) pack<kPhases<T>>(b, packed_b);
      macrokernel(block, k_block, packed_b);
      done = k_block.end;
    } while (done < block.problem.k);
  }

  void macrokernel(const Block& block, Range k_block, Panels<W> b) {
    const int64_t columns = block.columns.size();
    const int64_t panels = divide_up(columns, kWidth);
    const bool is_last = k_block.end == block.problem.k;
    const bool is_only = is_last && k_block.begin == 0;
    const Submatrix<T> next_b = b_after(block, k_block);
    Prefetcher b_ahead = next_b == packed_from_ ? Prefetcher() : next_b.prefetcher();
    const int64_t b_lines = b_ahead.lines_per_step(panels * divide_up(block.rows.size(), kTileRows));

    for (int64_t first_row = block.rows.begin; first_row < block.rows.end; first_row += kPackedRows) {
      const int64_t end_row = std::min(block.rows.end, first_row + kPackedRows);
      pack(a_of(block, first_row, k_block), {a_, kPackedStride, kWidth});
      // The microkernel reads the padding rows, and subnormals there would be slow.
      for (int64_t row = end_row - first_row; row % (kTileRows / 3) != 0; ++row) {
        std::fill_n(a_ + (row * kPackedStride), k_block.size(), W{0});
      }
      Prefetcher a_ahead = a_after(block, first_row, k_block).prefetcher();
      const int64_t a_lines = a_ahead.lines_per_step(panels * divide_up(end_row - first_row, kTileRows));

      for (int64_t row = first_row; row < end_row; row += kTileRows) {
        const Range rows{row, std::min(end_row, row + kTileRows)};
        const Panels<W> accumulator{accumulator_ + (is_only ? 0 : (row - block.rows.begin) * panels * kWidth),
                                    kWidth, kTileRows * kWidth};
        const W* a = a_ + ((row - first_row) * kPackedStride);
        Prefetcher out_ahead = is_last ? output_prefetcher(block, rows) : Prefetcher();
        const int64_t out_lines = out_ahead.lines_per_step(panels);
        for (int64_t column = 0; column < columns; column += kWidth) {
          a_ahead.fetch(a_lines);
          b_ahead.fetch(b_lines);
          out_ahead.fetch(out_lines);
          microkernel_for<W, kPhases<T>>(rows.size(), columns - column)(
              a, b.at(0, column), k_block.size(), accumulator.at(0, column), k_block.begin > 0);
        }
        if (is_last) write(block, rows, accumulator);
      }
    }
  }

  void skinny_block(const Block& block) {
    const Range all{0, block.problem.k};
    const Submatrix<T> a = Submatrix<T>::of(batch_.a, block.problem.a_offset, block.rows, all);
    const Panels<W> totals{accumulator_, padded(block.columns.size()), kWidth};
    std::fill_n(totals.first, block.rows.size() * totals.row_stride, W{0});
    const Submatrix<T> b = b_of(block, all);
    const bool has_dense_columns = b.column_major || b.stride == 1;
    if (all.size() > 0) (has_dense_columns ? skinny_by_columns<T> : skinny_by_rows<T>)(a, b, totals);
    write(block, block.rows, totals);
  }

  const GemmPlan& plan_;
  const GemmBatch& batch_;
  std::optional<Block> upcoming_;
  Scratch scratch_;
  W* a_ = scratch_.take<W>(kPackedRows * kPackedStride);
  W* b_ = scratch_.take<W>((kBlockK + 1) * kMaxColumns);
  W* accumulator_ = scratch_.take<W>(GemmPlan::kMaxRows * kMaxColumns);
  Submatrix<T> packed_from_;
};

}  // namespace
}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

namespace backreel::detail::cpu {

void gemm(ThisLevel /*level*/, const GemmPlan& plan, Tasks& tasks) {
  visit_float(plan.batch().dtype, [&]<class T>() { BACKREEL_LEVEL::GemmWorker<T>(plan).run(tasks); });
}

}  // namespace backreel::detail::cpu
