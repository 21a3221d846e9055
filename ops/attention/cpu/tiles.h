#pragma once

#include "ops/attention/cpu/product.h"
#include "ops/attention/cpu/softmax.h"

// What the forward and backward passes share. A task's rows are cut into panels, and stored transposed, with
// a row to a lane. So a softmax never sums across lanes, and k and v are never transposed.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

template <class W>
constexpr int64_t kPanel = kTileVectors * kLanes<W>;

// A transposed block. A panel is named by its first row within the block.
template <class W>
struct RowPanels {
  W* first;
  int64_t width;

  Rows<W> operator[](int64_t row) const { return {first + (row * width), kPanel<W>}; }
};

// A thread's block of rows, and the tile of keys that is passing it.
template <class W>
struct RowBlock {
  static_assert(AttentionPlan::kRowStep % kPanel<W> == 0);

  RowBlock(const AttentionPlan& plan, RowAccess<W> row_access)
      : params(plan.params()), access(row_access), max_rows(round_up(plan.max_rows(), kPanel<W>)) {}

  RowPanels<W> take_panels(int64_t width) { return {memory.take(max_rows * padded(width)), padded(width)}; }

  Range panel_at(int64_t row) const {
    return {task.rows.begin + row, task.rows.clamp(task.rows.begin + row + kPanel<W>)};
  }

  Range tile_at(int64_t key) const { return {key, task.keys.clamp(key + AttentionPlan::kTileKeys)}; }

  // Reads a panel into `rows`, filled up with 0, and transposes that.
  [[gnu::noinline]] void read_panel(const Heads& x, int64_t width, int64_t row, Rows<W> rows,
                                    Rows<W> panel) const {
    access.read_rows(x, width, task, task.groups.begin, panel_at(row), rows);
    std::fill(rows[panel_at(row).size()], rows[kPanel<W>], W{0});
    transpose_rows(rows, kPanel<W>, padded(width), panel);
  }

  [[gnu::noinline]] void read_tile(Range tile) {
    next_k = prefetcher(params.k, params.width, tile_at(tile.end), access.element_bytes);
    next_v = prefetcher(params.v, params.value_width, tile_at(tile.end), access.element_bytes);
    access.read_keys(params.k, params.width, task, task.groups.begin, tile, k);
    access.read_keys(params.v, params.value_width, task, task.groups.begin, tile, v);
    // Products run past the last key. Those results are ignored, but subnormals there would be slow.
    for (const Rows<W> x : {k, v}) std::fill(x[tile.size()], x[tile.size() + kTileHeight], W{0});
  }

  Prefetcher prefetcher(const Heads& x, int64_t width, Range tile, int64_t element_bytes) const {
    if (tile.size() == 0) return {};
    const char* first = address_of(x, place_of_key(task, task.groups.begin, tile.begin), element_bytes);
    return {first, width * element_bytes, tile.size(), x.token_stride * element_bytes};
  }

  // The masked scores [keys, panel], for some keys of the tile.
  [[gnu::noinline]] void score(int64_t row, Range tile, Range keys, Rows<W> scores) {
    multiply_panel(as_is(k.from(keys.begin - tile.begin)), q[row], keys.size(), params.width, scores,
                   kNothing<W>, next_k);
    const Range rows = panel_at(row);
    if (task.problem.sees_all(task.queries_of(rows), keys)) return;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const Range queries = task.problem.queries_of({key, key + 1});
      W* lanes = scores[key - keys.begin];
      const auto lane_of = [&](int64_t query) {
        return rows.clamp(query * task.heads_per_group) - rows.begin;
      };
      std::fill(lanes, lanes + lane_of(queries.begin), kMasked<W>);
      std::fill(lanes + lane_of(queries.end), lanes + rows.size(), kMasked<W>);
    }
  }

  const AttentionParams& params;
  RowAccess<W> access;
  AttentionTask task{};
  Prefetcher next_k, next_v;
  int64_t max_rows;
  int64_t max_keys = std::min(params.keys, AttentionPlan::kTileKeys) + kTileHeight;
  Workspace<W> memory;
  RowPanels<W> q = take_panels(params.width);
  Rows<W> k = memory.take_rows(max_keys, params.width);
  Rows<W> v = memory.take_rows(max_keys, params.value_width);
  Rows<W> staging = memory.take_rows(kPanel<W>, std::max(params.width, params.value_width));
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
