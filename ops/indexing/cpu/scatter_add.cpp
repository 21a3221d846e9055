#include <algorithm>

#include "core/cpu/parallel.h"
#include "core/cpu/scratch.h"
#include "core/cpu/tasks.h"
#include "core/cpu/vectorised.h"
#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "ops/common/range.h"
#include "ops/indexing/gather_params.h"

// A task owns a piece of one slab of the table, and looks through the slab's picks for those that fall in it.
// So each sum is in order of picks, however the table is cut.
namespace backreel::detail {
namespace {

constexpr int64_t kMaxColumns = 1 << 16;
constexpr int64_t kMaxWidenedSums = 1 << 20;
// With shorter runs, looking through the picks again costs more than a thread saves.
constexpr int64_t kMinSharedRun = 32;

struct Piece {
  int64_t slab;
  Range rows, columns;
};

bool has_narrow_table(const ScatterAddParams& params) { return element_size(params.table_dtype) == 2; }

template <class T>
void add_picks(const ScatterAddParams& params, const Piece& piece, Wide<T>* sums, int64_t sums_stride) {
  const Picking& picking = params.picking;
  const int64_t width = piece.columns.size();
  // Unsigned, so that one comparison says whether it is in the piece.
  const auto row_of = [&](int64_t i) { return static_cast<uint64_t>(picking.indices[i] - piece.rows.begin); };
  const auto rows = static_cast<uint64_t>(piece.rows.size());
  const auto* terms = static_cast<const T*>(params.picked);
  const int64_t first = (piece.slab * picking.picks * picking.inner) + piece.columns.begin;
  if (picking.per_element) {
    for (int64_t pick = 0, at = first; pick < picking.picks; ++pick, at += picking.inner) {
      for (int64_t i = 0; i < width; ++i) {
        if (const uint64_t row = row_of(at + i); row < rows) {
          sums[(row * sums_stride) + i] += widen(terms[at + i]);
        }
      }
    }
    return;
  }
  for (int64_t pick = 0, at = first; pick < picking.picks; ++pick, at += picking.inner) {
    const uint64_t row = row_of(pick);
    if (row >= rows) continue;
    BACKREEL_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < width; ++i) sums[(row * sums_stride) + i] += widen(terms[at + i]);
  }
}

template <class T>
void sum_piece(const ScatterAddParams& params, const Piece& piece) {
  const int64_t inner = params.picking.inner;
  const int64_t corner =
      (((piece.slab * params.picking.indices.limit) + piece.rows.begin) * inner) + piece.columns.begin;
  if (!NarrowFloat<T> || !has_narrow_table(params)) {
    return add_picks<T>(params, piece, static_cast<Wide<T>*>(params.table) + corner, inner);
  }
  const int64_t width = piece.columns.size();
  cpu::Scratch scratch;
  auto* sums = scratch.take<Wide<T>>(piece.rows.size() * width);
  std::fill_n(sums, piece.rows.size() * width, 0);
  add_picks<T>(params, piece, sums, width);
  for (int64_t row = 0; row < piece.rows.size(); ++row, sums += width) {
    T* to = static_cast<T*>(params.table) + corner + (row * inner);
    for (int64_t i = 0; i < width; ++i) to[i] = convert<T>(sums[i]);
  }
}

}  // namespace

void ScatterAddParams::run(Cpu /*cpu*/) const {
  const int64_t rows = picking.indices.limit;
  if (picking.runs() == 0 || picking.inner == 0) return;
  // Where each column has indices of its own, strips need no second look through the picks.
  const int64_t widest =
      picking.per_element ? std::clamp<int64_t>(kMaxWidenedSums / rows, 1, 256) : kMaxColumns;
  const int64_t columns = std::min(picking.inner, widest);
  const int64_t strips = divide_up(picking.inner, columns);
  int64_t parts = 1;
  if (picking.run_length() >= kMinSharedRun) {
    const int64_t wanted = divide_up(2 * int64_t{cpu::available_threads()}, picking.outer * strips);
    parts = std::min({wanted, rows, divide_up(picking.picks, cpu::grain_for(columns))});
  }
  int64_t piece_rows = divide_up(rows, parts);
  if (has_narrow_table(*this)) piece_rows = std::min(piece_rows, kMaxWidenedSums / columns);
  parts = divide_up(rows, piece_rows);

  const int64_t cost = picking.picks * (columns + 8) / parts;
  visit([&]<class T>() {
    cpu::parallel_for_each(picking.outer * strips * parts, cost, [&](int64_t task) {
      const int64_t row = task % parts * piece_rows;
      const int64_t column = task / parts % strips * columns;
      const Piece piece{task / parts / strips,
                        {row, std::min(rows, row + piece_rows)},
                        {column, std::min(picking.inner, column + columns)}};
      cpu::vectorised<cpu::kIsF32<T>>([params = *this, piece] { sum_piece<T>(params, piece); });
    });
  });
}

}  // namespace backreel::detail
