#pragma once

#include <algorithm>

#include "cuda/primitives/divisor.h"
#include "ops/attention/attention_params.h"

// How attention's blocks find their tiles, from lengths that only the device may know.
namespace backreel::detail::gpu {

// A slice is one group of one row of the batch. Its tiles lie in numbered slots, and each packed sequence
// starts a new tile. A sequence's first slot follows from its start alone, which leaves some slots empty but
// needs no prefix sum.
struct TileSlots {
  int64_t rows_per_token;
  int tile_rows;
  int64_t slices, slots;
  // Blocks go through a section of this many slices slot by slot. A small section keeps its operands in L2,
  // and a large one leaves short tiles for the end of the grid.
  int64_t section;
  // They go through all sections for one band of this many slots, and then for the next.
  int64_t band;
  Divisor by_token{1}, by_tile{1};  // Of rows.

  struct Tile {
    AttentionProblem problem;
    int64_t group;
    int64_t first_row;  // Past the sequence's end in an empty slot.
    int64_t slot;       // Among those of all slices.
  };

  static TileSlots of(const AttentionParams& params, int64_t tokens, int64_t rows_per_token, int tile_rows) {
    const int64_t rows = tokens * rows_per_token;
    const int64_t slots =
        params.is_packed() ? (rows / tile_rows) + params.sequences.count : divide_up(rows, tile_rows);
    return {rows_per_token,          tile_rows,         params.batch * params.groups, slots, 1, slots,
            Divisor(rows_per_token), Divisor(tile_rows)};
  }

  BACKREEL_HOST_DEVICE int64_t count() const { return slices * slots; }

  // The count fits 32 bits, whose division is much the quicker.
  BACKREEL_HOST_DEVICE Tile find(const AttentionParams& params, uint32_t index, bool last_first) const {
    const auto in_band = static_cast<uint32_t>(band * slices);
    const auto first_step = static_cast<uint32_t>(index / in_band * band);
    const auto full = static_cast<uint32_t>(section * std::min(band, slots - first_step));
    index %= in_band;
    const auto first_slice = static_cast<uint32_t>(index / full * section);
    const auto width = static_cast<uint32_t>(std::min(section, slices - first_slice));
    const uint32_t slice = first_slice + (index % full % width);
    const uint32_t step = first_step + (index % full / width);
    const int64_t slot = last_first ? slots - 1 - step : step;
    const auto groups = static_cast<uint32_t>(params.groups);
    const int64_t among_all = (slice * slots) + slot;
    if (!params.is_packed()) {
      return {params.problem(slice / groups), slice % groups, slot * tile_rows, among_all};
    }

    const auto first_slot = [&](int64_t sequence) {
      const int64_t start =
          sequence > 0 ? Range{0, params.queries}.clamp(params.sequences.start(sequence)) : 0;
      return by_tile.quotient(start * rows_per_token) + sequence;
    };
    const int64_t sequence =
        partition_point(1, params.sequences.count, [&](int64_t i) { return first_slot(i) <= slot; }) - 1;
    return {params.problem(sequence), slice, (slot - first_slot(sequence)) * tile_rows, among_all};
  }
};

// Rows of one sequence and group, and the keys that a block takes them through. A row is a token and one
// head of the group, with the heads adjacent. So they share each load of K and V, and fill a tile in
// decoding.
struct QueryTile {
  AttentionProblem problem;
  int64_t group, split;
  Range rows, keys;  // Either may be empty.
};

struct ForwardSchedule {
  // The portable kernels' tiles of keys divide it.
  static constexpr int64_t kSplitStep = 128;

  TileSlots tiles;
  int64_t splits;
  // With several splits, the results that are still to be merged, in the wide type: [splits, rows, Dv] and
  // [splits, rows], with rows in the order of the statistics.
  void* partial_out = nullptr;
  void* partial_statistics = nullptr;

  BACKREEL_HOST_DEVICE int64_t blocks() const { return tiles.count() * splits; }

  // Under a causal mask the last rows see most keys, so they go first.
  BACKREEL_HOST_DEVICE QueryTile find(const AttentionParams& params, uint32_t block) const {
    const auto count = static_cast<uint32_t>(tiles.count());
    const auto [problem, group, first_row, slot] = tiles.find(params, block % count, true);
    const int64_t heads = tiles.rows_per_token;
    const Range rows{first_row, std::min(first_row + tiles.tile_rows, problem.queries * heads)};
    const int64_t split = block / count;
    if (rows.size() <= 0) return {problem, group, split, {0, 0}, {0, 0}};
    const Range keys =
        problem.keys_of({tiles.by_token.quotient(rows.begin), tiles.by_token.quotient(rows.end - 1) + 1});
    const auto steps = static_cast<uint32_t>(divide_up(keys.size(), kSplitStep));
    const int64_t share =
        (steps + static_cast<uint32_t>(splits) - 1) / static_cast<uint32_t>(splits) * kSplitStep;
    const int64_t first_key = keys.begin + (split * share);
    return {problem, group, split, rows, {keys.clamp(first_key), keys.clamp(first_key + share)}};
  }
};

}  // namespace backreel::detail::gpu
