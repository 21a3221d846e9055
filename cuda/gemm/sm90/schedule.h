#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "cuda/gemm/launchers.h"

// How the Hopper kernel cuts its products into tiles, and in what order it takes them. The depth is never
// cut, so none of this has an effect on the bits of a result.
namespace backreel::detail::gpu::hopper {

constexpr int kTileColumns = 256;
constexpr int kMaxTileRows = 256;
// The heights that the kernel has code for are the multiples of these. Split by depth, a tile's rows lie
// along the lines of its boxes, and a line cannot be cut.
constexpr int kRowStepByRows = 16;
constexpr int kRowStepByDepth = 64;

// What a cluster computes at a time: up to kMaxTileRows rows by kTileColumns columns of one group's output.
struct alignas(16) Tile {
  GmmParams::Split split;
  bool is_top_of_band;
  int group;
  int row;      // Of the product's `a`.
  int out_row;  // Counted through all groups.
  int rows;     // 0 says that no tile is left.
  int column;
  int depth_begin, depth_end;
};

// An output cut into strips of nearly equal height. So a group that is a row too tall for two strips gets
// three lower ones, and no strip is mostly padding.
class Strips {
 public:
  BACKREEL_HOST_DEVICE Strips(int rows, int columns, int most_rows, int row_step)
      : rows_(rows),
        row_step_(row_step),
        count_(parts(rows, most_rows)),
        tiles_across_(parts(columns, kTileColumns)) {}

  BACKREEL_HOST_DEVICE int tile_count() const { return count_ * tiles_across_; }

  // Tiles go down bands of a few strips, so that those in flight together share both operands in L2.
  BACKREEL_HOST_DEVICE Tile tile(int number) const {
    constexpr int kMaxStripsInBand = 10;
    const int band = parts(count_, parts(count_, kMaxStripsInBand));
    const int top = number / (band * tiles_across_) * band;
    const int height = std::min(band, count_ - top);
    const int within = number - (top * tiles_across_);
    const int strip = top + (within % height);

    Tile tile{};
    tile.is_top_of_band = strip == top;
    tile.row = start_of(strip);
    tile.rows = std::min(start_of(strip + 1), rows_) - tile.row;
    tile.column = within / height * kTileColumns;
    return tile;
  }

 private:
  // Narrower than divide_up, as a GPU divides 64-bit numbers slowly.
  static BACKREEL_HOST_DEVICE int parts(unsigned count, unsigned step) {
    return static_cast<int>((count + step - 1) / step);
  }

  BACKREEL_HOST_DEVICE int start_of(int strip) const {
    const int steps = parts(rows_, row_step_);
    return ((strip * (steps / count_)) + std::min(strip, steps % count_)) * row_step_;
  }

  int rows_, row_step_, count_, tiles_across_;
};

// The kernel goes through the groups once for each pass. Dear tiles come first, so that cheap ones fill the
// gaps at the end.
enum class Pass { long_groups_by_depth, by_rows, short_groups_by_depth, end };

BACKREEL_HOST_DEVICE Pass next(Pass pass) { return static_cast<Pass>(static_cast<int>(pass) + 1); }

// It is made on the host, which knows the shapes but not the sizes of the groups.
class Schedule {
 public:
  Schedule(const GmmProducts& products, int clusters) {
    const Groups& groups = products.either().groups;
    long_group_ = static_cast<int>(std::min(2 * groups.rows / groups.count, groups.rows));
    if (const GmmParams* product = products.by_rows) {
      by_rows_ = {.n = static_cast<int>(product->n),
                  .k = static_cast<int>(product->k),
                  .most_rows = height_that_fills_waves(groups, tiles_across(product->n), clusters)};
      long_group_ = std::min(long_group_, by_rows_.k / 2);
    }
    if (const GmmParams* product = products.by_depth) {
      by_depth_ = {.m = static_cast<int>(product->m), .n = static_cast<int>(product->n)};
    }
    const double all_depth =
        static_cast<double>(groups.rows) / kMaxTileRows *
        ((tiles_across(by_rows_.n) * by_rows_.k) + (tiles_across(by_depth_.n) * by_depth_.m));
    fair_depth_ = static_cast<int>(std::clamp(all_depth / clusters, 64.0, 0x1p29));
  }

  BACKREEL_HOST_DEVICE Pass first_pass() const {
    return by_depth_.m > 0 ? Pass::long_groups_by_depth : Pass::by_rows;
  }
  BACKREEL_HOST_DEVICE Pass end_pass() const { return by_depth_.m > 0 ? Pass::end : next(Pass::by_rows); }

  BACKREEL_HOST_DEVICE int tile_count(Pass pass, Range rows) const { return strips(pass, rows).tile_count(); }

  BACKREEL_HOST_DEVICE Tile tile(Pass pass, int group, Range rows, int number) const {
    Tile tile = strips(pass, rows).tile(number);
    tile.group = group;
    if (pass == Pass::by_rows) {
      tile.split = GmmParams::Split::rows;
      tile.row += static_cast<int>(rows.begin);
      tile.out_row = tile.row;
      tile.depth_end = by_rows_.k;
    } else {
      tile.split = GmmParams::Split::depth;
      tile.out_row = (group * by_depth_.m) + tile.row;
      tile.depth_begin = static_cast<int>(rows.begin);
      tile.depth_end = static_cast<int>(rows.end);
    }
    return tile;
  }

 private:
  static constexpr int kLowestStrip = kMaxTileRows / 4;

  static double tiles_across(int64_t columns) {
    return static_cast<double>(divide_up(columns, kTileColumns));
  }

  // Where there are only a few waves of tiles, a last one that is half empty costs more than lower strips do.
  static int height_that_fills_waves(const Groups& groups, double across, int clusters) {
    constexpr int kFewWaves = 4;
    const auto count = static_cast<double>(groups.count);
    const auto rows = static_cast<double>(groups.rows);
    // A group's strips round up by a half on average. The root allows for their scatter.
    const double rounding = (count / 2) + (std::sqrt(count) / 3);
    const double tall_strips = std::max((rows / kMaxTileRows) + rounding, std::min(count, rows));
    const double waves = std::ceil(tall_strips * across / clusters);
    if (waves > kFewWaves) return kMaxTileRows;
    const double strips = std::max(std::floor(waves * clusters / across) - rounding, 1.0);
    const auto height = static_cast<int>(std::ceil(rows / strips / kRowStepByRows)) * kRowStepByRows;
    return std::clamp(height, kLowestStrip, kMaxTileRows);
  }

  BACKREEL_HOST_DEVICE Strips strips(Pass pass, Range rows) const {
    const auto size = static_cast<int>(rows.size());
    if (pass == Pass::by_rows) return {size, by_rows_.n, by_rows_.most_rows, kRowStepByRows};
    const bool is_its_turn = (size > long_group_) == (pass == Pass::long_groups_by_depth);
    // No tile of a very long group should outlast all the rest of the work.
    const int halvings = (size > fair_depth_ ? 1 : 0) + (size > 2 * fair_depth_ ? 1 : 0);
    return {is_its_turn ? by_depth_.m : 0, by_depth_.n, kMaxTileRows >> halvings, kRowStepByDepth};
  }

  // An absent product has no columns, and so no tiles.
  struct {
    int n = 0, k = 0, most_rows = kMaxTileRows;
  } by_rows_;
  struct {
    int m = 0, n = 0;
  } by_depth_;
  int long_group_;
  int fair_depth_;  // Of a whole tile that would be all of one cluster's share.
};

}  // namespace backreel::detail::gpu::hopper
