#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "cuda/gemm/launchers.h"

// How the Hopper kernel cuts its GEMMs into tiles, and in what order it takes them. There is no split-K, so
// none of this has an effect on the bits of a result.
namespace backreel::detail::gpu::gemm_sm90 {

constexpr int kTileColumns = 256;
constexpr int kMaxTileRows = 256;
constexpr int kMaxF64TileRows = kMaxTileRows / 2;  // Of exact f32, whose accumulator is twice as wide.
// The heights that the kernel has code for are the multiples of these. A K-grouped `a` is M-major, so it
// comes in whole 128-byte swizzle atoms.
constexpr int kMGroupedRowStep = 16;
constexpr int kKGroupedRowStep = 64;

// What a cluster computes at a time: up to kMaxTileRows rows by kTileColumns columns of one group's output.
struct alignas(16) Tile {
  Grouping grouping;
  bool is_top_of_band : 1, is_leftmost : 1;
  bool is_second : 1;  // Of two K-grouped GEMMs in one launch.
  int16_t columns;
  int group;
  int row;      // Of the GEMM's `a`.
  int out_row;  // Counted through all groups.
  int rows;     // 0 says that no tile is left.
  int column;
  int k_begin, k_end;
};

// An output cut into tiles of nearly equal height. So a group that is a row too tall for two tiles gets three
// shorter ones, and no tile is mostly padding.
class TileGrid {
 public:
  BACKREEL_HOST_DEVICE TileGrid(int rows, int columns, int max_rows, int row_step)
      : rows_(rows),
        columns_(columns),
        row_step_(row_step),
        count_(parts(rows, max_rows)),
        tiles_across_(parts(columns, kTileColumns)) {}

  BACKREEL_HOST_DEVICE int tile_count() const { return count_ * tiles_across_; }

  // Tiles are rasterized down bands a few tiles high, so that those in flight together share both operands in
  // L2.
  BACKREEL_HOST_DEVICE Tile tile(int index) const {
    constexpr int kMaxBand = 10;
    const int band = parts(count_, parts(count_, kMaxBand));
    const int top = index / (band * tiles_across_) * band;
    const int height = std::min(band, count_ - top);
    const int within = index - (top * tiles_across_);
    const int row_tile = top + (within % height);

    Tile tile{};
    tile.is_top_of_band = row_tile == top;
    tile.row = start_of(row_tile);
    tile.rows = std::min(start_of(row_tile + 1), rows_) - tile.row;
    tile.column = within / height * kTileColumns;
    tile.columns = static_cast<int16_t>(std::min(columns_ - tile.column, int{kTileColumns}));
    tile.is_leftmost = tile.column == 0;
    return tile;
  }

 private:
  // Narrower than divide_up, as a GPU divides 64-bit numbers slowly.
  static BACKREEL_HOST_DEVICE int parts(unsigned count, unsigned step) {
    return static_cast<int>((count + step - 1) / step);
  }

  BACKREEL_HOST_DEVICE int start_of(int row_tile) const {
    const int steps = parts(rows_, row_step_);
    return ((row_tile * (steps / count_)) + std::min(row_tile, steps % count_)) * row_step_;
  }

  int rows_, columns_, row_step_, count_, tiles_across_;
};

// The kernel goes through the groups once for each pass. Costly tiles come first, so that cheap ones fill the
// gaps at the end.
enum class Pass { long_k_groups, m_grouped, short_k_groups, end };

BACKREEL_HOST_DEVICE Pass next(Pass pass) { return static_cast<Pass>(static_cast<int>(pass) + 1); }

// It is made on the host, which knows the shapes but not the sizes of the groups.
class Schedule {
 public:
  Schedule(const GmmLaunch& launch, int clusters)
      : tallest_(launch.primary().is_exact_f32() ? kMaxF64TileRows : kMaxTileRows) {
    const Groups& groups = launch.primary().groups;
    long_group_ = static_cast<int>(std::min(2 * groups.rows / groups.count, groups.rows));
    if (const GmmParams* gemm = launch.m_grouped) {
      m_grouped_ = {.n = static_cast<int>(gemm->n),
                    .k = static_cast<int>(gemm->k),
                    .max_rows = height_that_fills_waves(groups, tiles_across(gemm->n), clusters)};
      long_group_ = std::min(long_group_, m_grouped_.k / 2);
    }
    if (const GmmParams* gemm = launch.k_grouped) {
      k_grouped_ = {.m = static_cast<int>(gemm->m), .n = static_cast<int>(gemm->n)};
    }
    const double total_k =
        static_cast<double>(groups.rows) / tallest_ *
        ((tiles_across(m_grouped_.n) * m_grouped_.k) + (tiles_across(k_grouped_.n) * k_grouped_.m));
    k_per_cluster_ = static_cast<int>(std::clamp(total_k / clusters, 64.0, 0x1p29));
  }

  BACKREEL_HOST_DEVICE Pass first_pass() const {
    return k_grouped_.m > 0 ? Pass::long_k_groups : Pass::m_grouped;
  }
  BACKREEL_HOST_DEVICE Pass end_pass() const { return k_grouped_.m > 0 ? Pass::end : next(Pass::m_grouped); }

  BACKREEL_HOST_DEVICE int tile_count(Pass pass, Range rows) const {
    return tile_grid(pass, rows).tile_count();
  }

  BACKREEL_HOST_DEVICE Tile tile(Pass pass, int group, Range rows, int index) const {
    Tile tile = tile_grid(pass, rows).tile(index);
    tile.group = group;
    if (pass == Pass::m_grouped) {
      tile.grouping = Grouping::m;
      tile.row += static_cast<int>(rows.begin);
      tile.out_row = tile.row;
      tile.k_end = m_grouped_.k;
    } else {
      tile.grouping = Grouping::k;
      tile.out_row = (group * k_grouped_.m) + tile.row;
      tile.k_begin = static_cast<int>(rows.begin);
      tile.k_end = static_cast<int>(rows.end);
    }
    return tile;
  }

 private:
  static constexpr int kMinTileRows = kMaxTileRows / 4;

  static double tiles_across(int64_t columns) {
    return static_cast<double>(divide_up(columns, kTileColumns));
  }

  // Where there are only a few waves of tiles, a last one that is half empty costs more than shorter tiles
  // do.
  int height_that_fills_waves(const Groups& groups, double across, int clusters) const {
    constexpr int kFewWaves = 4;
    const auto count = static_cast<double>(groups.count);
    const auto rows = static_cast<double>(groups.rows);
    // A group wastes half a tile's height on average. The root adds about one standard deviation.
    const double rounding = (count / 2) + (std::sqrt(count) / 3);
    const double full_row_tiles = std::max((rows / tallest_) + rounding, std::min(count, rows));
    const double waves = std::ceil(full_row_tiles * across / clusters);
    if (waves > kFewWaves) return tallest_;
    const double row_tiles = std::max(std::floor(waves * clusters / across) - rounding, 1.0);
    const auto height = static_cast<int>(std::ceil(rows / row_tiles / kMGroupedRowStep)) * kMGroupedRowStep;
    return std::clamp(height, kMinTileRows, tallest_);
  }

  BACKREEL_HOST_DEVICE TileGrid tile_grid(Pass pass, Range rows) const {
    const auto size = static_cast<int>(rows.size());
    if (pass == Pass::m_grouped) return {size, m_grouped_.n, m_grouped_.max_rows, kMGroupedRowStep};
    const bool is_in_pass = (size > long_group_) == (pass == Pass::long_k_groups);
    // No tile of a very long group should outlast all the rest of the work.
    const int halvings = (size > k_per_cluster_ ? 1 : 0) + (size > 2 * k_per_cluster_ ? 1 : 0);
    return {is_in_pass ? k_grouped_.m : 0, k_grouped_.n, std::max(tallest_ >> halvings, int{kMinTileRows}),
            kKGroupedRowStep};
  }

  int tallest_;
  // An absent GEMM has no columns, and so no tiles.
  struct {
    int n = 0, k = 0, max_rows = kMaxTileRows;
  } m_grouped_;
  struct {
    int m = 0, n = 0;
  } k_grouped_;
  int long_group_;
  int k_per_cluster_;  // The K at which one whole tile would be all of a cluster's share.
};

}  // namespace backreel::detail::gpu::gemm_sm90
