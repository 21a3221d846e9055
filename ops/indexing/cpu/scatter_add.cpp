#include <algorithm>

#include "core/cpu/parallel.h"
#include "core/cpu/scratch.h"
#include "core/cpu/tasks.h"
#include "core/cpu/vectorised.h"
#include "core/kernels/convert.h"
#include "ops/common/range.h"
#include "ops/indexing/gather_params.h"

// A task owns a tile of one slab (one outer index) of the table, and scans the slab's indices for those that
// fall in it. So each sum is in the order of the indices, whatever the tiling.
namespace backreel::detail {
namespace {

constexpr int64_t kMaxColumns = 1 << 16;
constexpr int64_t kMaxWidenedSums = 1 << 20;
// With shorter slices, scanning the indices again costs more than another thread saves.
constexpr int64_t kMinSplitSlice = 32;

struct Tile {
  int64_t slab;
  Range rows, columns;
};

bool has_narrow_table(const ScatterAddParams& params) { return element_size(params.table_dtype) == 2; }

template <class T>
void add_terms(const ScatterAddParams& params, const Tile& tile, Wide<T>* sums, int64_t sums_stride) {
  const GatherMap& map = params.map;
  const int64_t width = tile.columns.size();
  // Unsigned, so that one comparison says whether it is in the tile.
  const auto row_of = [&](int64_t i) {
    return static_cast<uint64_t>((params.has_padding ? map.indices.values[i] : map.indices[i]) -
                                 tile.rows.begin);
  };
  const auto rows = static_cast<uint64_t>(tile.rows.size());
  const auto* terms = static_cast<const T*>(params.gathered);
  const int64_t first = (tile.slab * map.length * map.inner) + tile.columns.begin;
  if (map.per_element) {
    for (int64_t position = 0, at = first; position < map.length; ++position, at += map.inner) {
      for (int64_t i = 0; i < width; ++i) {
        if (const uint64_t row = row_of(at + i); row < rows) {
          sums[(row * sums_stride) + i] += widen(terms[at + i]);
        }
      }
    }
    return;
  }
  for (int64_t position = 0, at = first; position < map.length; ++position, at += map.inner) {
    const uint64_t row = row_of(position);
    if (row >= rows) continue;
    BACKREEL_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < width; ++i) sums[(row * sums_stride) + i] += widen(terms[at + i]);
  }
}

template <class T>
void sum_tile(const ScatterAddParams& params, const Tile& tile) {
  const int64_t inner = params.map.inner;
  const int64_t corner =
      (((tile.slab * params.map.indices.limit) + tile.rows.begin) * inner) + tile.columns.begin;
  if (!NarrowFloat<T> || !has_narrow_table(params)) {
    return add_terms<T>(params, tile, static_cast<Wide<T>*>(params.table) + corner, inner);
  }
  const int64_t width = tile.columns.size();
  cpu::Scratch scratch;
  auto* sums = scratch.take<Wide<T>>(tile.rows.size() * width);
  std::fill_n(sums, tile.rows.size() * width, 0);
  add_terms<T>(params, tile, sums, width);
  for (int64_t row = 0; row < tile.rows.size(); ++row, sums += width) {
    T* to = static_cast<T*>(params.table) + corner + (row * inner);
    for (int64_t i = 0; i < width; ++i) to[i] = convert<T>(sums[i] + widen(to[i]));
  }
}

}  // namespace

void ScatterAddParams::run(Cpu /*cpu*/) const {
  const int64_t rows = map.indices.limit;
  if (map.slices() == 0 || map.inner == 0) return;
  // Where each column has indices of its own, strips need no second scan of them.
  const int64_t widest = map.per_element ? std::clamp<int64_t>(kMaxWidenedSums / rows, 1, 256) : kMaxColumns;
  const int64_t columns = std::min(map.inner, widest);
  const int64_t strips = divide_up(map.inner, columns);
  int64_t parts = 1;
  if (map.slice_size() >= kMinSplitSlice) {
    const int64_t wanted = divide_up(2 * int64_t{cpu::available_threads()}, map.outer * strips);
    parts = std::min({wanted, rows, divide_up(map.length, cpu::grain_for(columns))});
  }
  int64_t tile_rows = divide_up(rows, parts);
  if (has_narrow_table(*this)) tile_rows = std::min(tile_rows, kMaxWidenedSums / columns);
  parts = divide_up(rows, tile_rows);

  const int64_t cost = map.length * (columns + 8) / parts;
  visit([&]<class T>() {
    cpu::parallel_for_each(map.outer * strips * parts, cost, [&](int64_t task) {
      const int64_t row = task % parts * tile_rows;
      const int64_t column = task / parts % strips * columns;
      const Tile tile{task / parts / strips,
                      {row, std::min(rows, row + tile_rows)},
                      {column, std::min(map.inner, column + columns)}};
      cpu::vectorised<cpu::kIsF32<T>>([params = *this, tile] { sum_tile<T>(params, tile); });
    });
  });
}

}  // namespace backreel::detail
