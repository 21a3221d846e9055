#include "cuda/moe/sm90/schedule.h"

#include <numeric>

#include "tests/cuda/gemm/schedule_testing.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using namespace detail::gpu::moe_sm90;

detail::Groups groups_of(const std::vector<int64_t>& sizes) {
  return {.sizes = {}, .count = std::ssize(sizes), .rows = std::reduce(sizes.begin(), sizes.end())};
}

// Counts the tiles over each element of a matrix.
struct Coverage {
  Coverage(int64_t rows, int64_t columns) : counts(zeros({rows, columns})) {}

  void add(int row, const Tile& tile) const {
    REQUIRE((tile.row % kRowStep == 0 && tile.rows > 0 && tile.rows <= kMaxTileRows && tile.columns > 0));
    REQUIRE((row + tile.rows <= counts.size(0) && tile.column + tile.columns <= counts.size(1)));
    Tensor part = counts.slice(0, row, row + tile.rows).slice(1, tile.column, tile.column + tile.columns);
    part.copy_(part + 1);
  }
  void expect_ones() const { expect_exact(counts, ones_like(counts)); }

  Tensor counts;
};

CPU_TEST("moe's Hopper schedules: tiles cover each output once, from their own expert's rows") {
  for_each_seed(20, [] {
    const std::vector<int64_t> boundaries = any_boundaries(any_between(1, 900), any_of(std::array{1, 2, 5}));
    const std::vector<int64_t> sizes = sizes_between(boundaries);
    const detail::Groups groups = groups_of(sizes);
    const std::array features{any_between(1, 600), any_between(0, 1) * any_between(1, 300)};
    const int64_t width = any_between(1, 300);
    const int clusters = any_of(std::array{1, kClustersOfH100});

    const Coverage hidden(features[0], groups.rows);
    for (const Tile& tile : tiles_of(MGroupedSchedule(groups, features[0], width, clusters), sizes)) {
      hidden.add(tile.row, tile);
      CHECK((tile.column >= boundaries[tile.group] &&
             tile.column + tile.columns <= boundaries[tile.group + 1]));
      CHECK((tile.k_begin == 0 && tile.k_end == width));
    }
    hidden.expect_ones();

    const std::array wgrads{Coverage(groups.count * features[0], width),
                            Coverage(groups.count * features[1], width)};
    for (const Tile& tile : tiles_of(WgradSchedule(groups, features, width, clusters), sizes)) {
      wgrads[tile.is_second ? 1 : 0].add(tile.out_row, tile);
      CHECK((tile.k_begin == boundaries[tile.group] && tile.k_end == boundaries[tile.group + 1]));
    }
    for (const Coverage& wgrad : wgrads) wgrad.expect_ones();
  });
}

CPU_TEST("moe's Hopper schedules: a long expert's wgrads come first, and are cut lower") {
  const std::vector<int64_t> sizes{10, 20, 30000, 30, 40, 50};
  const std::vector<Tile> tiles =
      tiles_of(WgradSchedule(groups_of(sizes), {1024, 512}, 512, kClustersOfH100), sizes);
  CHECK((tiles.front().group == 2 && tiles.front().rows == kRowStep));
  CHECK((tiles.back().group == 5 && tiles.back().rows == kMaxTileRows));
}

}  // namespace
}  // namespace backreel::testing
