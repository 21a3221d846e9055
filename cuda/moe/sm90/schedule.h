#pragma once

#include <array>

#include "cuda/gemm/sm90/schedule.h"

// How moe's fused GEMMs are cut into tiles. In all of them a tile's rows are features of the hidden layer,
// and its columns are what is gathered: tokens in the M-grouped GEMMs, and the tokens' features in the
// wgrads.
namespace backreel::detail::gpu::moe_sm90 {

using namespace gemm_sm90;

// Tiles have code for this many rows, or twice as many.
constexpr int kRowStep = kMaxTileRows / 2;

// Short tiles move more bytes for their work, so they pay only where tall ones would leave clusters idle.
inline int tile_height(int64_t short_tiles, int clusters) {
  return short_tiles <= clusters ? kRowStep : kMaxTileRows;
}

class MGroupedSchedule {
 public:
  MGroupedSchedule(const Groups& groups, int64_t features, int64_t k, int clusters)
      : features_(static_cast<int>(features)), k_(static_cast<int>(k)) {
    const int64_t across = std::min(groups.rows, (groups.rows / kTileColumns) + groups.count);
    max_rows_ = tile_height(across * divide_up(features, kRowStep), clusters);
  }

  BACKREEL_HOST_DEVICE static Pass first_pass() { return Pass::m_grouped; }
  BACKREEL_HOST_DEVICE static Pass end_pass() { return next(Pass::m_grouped); }

  BACKREEL_HOST_DEVICE int tile_count(Pass /*pass*/, Range rows) const { return grid(rows).tile_count(); }

  BACKREEL_HOST_DEVICE Tile tile(Pass /*pass*/, int group, Range rows, int index) const {
    Tile tile = grid(rows).tile(index);
    tile.grouping = Grouping::m;
    tile.group = group;
    tile.column += static_cast<int>(rows.begin);
    tile.k_end = k_;
    return tile;
  }

 private:
  BACKREEL_HOST_DEVICE TileGrid grid(Range rows) const {
    return {features_, static_cast<int>(rows.size()), max_rows_, kRowStep};
  }

  int features_, k_, max_rows_;
};

// For two wgrads of [groups, features, width].
class WgradSchedule {
 public:
  WgradSchedule(const Groups& groups, std::array<int64_t, 2> features, int64_t width, int clusters)
      : features_{static_cast<int>(features[0]), static_cast<int>(features[1])},
        width_(static_cast<int>(width)),
        long_group_(static_cast<int>(std::min(2 * groups.rows / groups.count, groups.rows))) {
    const int64_t short_tiles = divide_up(width, kTileColumns) *
                                (divide_up(features[0], kRowStep) + divide_up(features[1], kRowStep));
    // No tall tile of a very long group should outlast a cluster's share of all the work.
    const int64_t share = std::min(groups.rows * short_tiles / 2 / clusters, groups.rows);
    max_size_of_tall_ =
        tile_height(groups.count * short_tiles, clusters) == kRowStep ? 0 : static_cast<int>(share);
  }

  BACKREEL_HOST_DEVICE static Pass first_pass() { return Pass::long_k_groups; }
  BACKREEL_HOST_DEVICE static Pass end_pass() { return Pass::end; }

  BACKREEL_HOST_DEVICE int tile_count(Pass pass, Range rows) const {
    if (pass != (rows.size() > long_group_ ? Pass::long_k_groups : Pass::short_k_groups)) return 0;
    return grid(features_[0], rows).tile_count() + grid(features_[1], rows).tile_count();
  }

  BACKREEL_HOST_DEVICE Tile tile(Pass /*pass*/, int group, Range rows, int index) const {
    const int of_first = grid(features_[0], rows).tile_count();
    const bool is_second = index >= of_first;
    const int features = is_second ? features_[1] : features_[0];
    Tile tile = grid(features, rows).tile(is_second ? index - of_first : index);
    tile.grouping = Grouping::k;
    tile.is_second = is_second;
    tile.group = group;
    tile.out_row = (group * features) + tile.row;
    tile.k_begin = static_cast<int>(rows.begin);
    tile.k_end = static_cast<int>(rows.end);
    return tile;
  }

 private:
  BACKREEL_HOST_DEVICE TileGrid grid(int features, Range rows) const {
    return {features, width_, rows.size() > max_size_of_tall_ ? kRowStep : kMaxTileRows, kRowStep};
  }

  std::array<int, 2> features_;
  int width_, long_group_, max_size_of_tall_;
};

}  // namespace backreel::detail::gpu::moe_sm90
