#include "cuda/gemm/sm90/schedule.h"

#include <numeric>

#include "tests/cuda/gemm/schedule_testing.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using namespace detail::gpu::gemm_sm90;
using detail::GmmParams;
using detail::Grouping;

// `da` is [rows, k] and `db` is [groups, k, n].
struct Backward {
  std::vector<int64_t> sizes;
  int k, n;
  bool wants_da = true, wants_db = true;
  int clusters = kClustersOfH100;

  int64_t rows() const { return std::reduce(sizes.begin(), sizes.end()); }

  std::vector<Tile> tiles() const {
    GmmParams da{};
    da.groups.count = std::ssize(sizes);
    da.groups.rows = rows();
    GmmParams db = da;
    da.n = db.m = k;
    da.k = db.n = n;
    const Schedule schedule({.m_grouped = wants_da ? &da : nullptr, .k_grouped = wants_db ? &db : nullptr},
                            clusters);
    return tiles_of(schedule, sizes);
  }
};

bool reads_its_own_group(const Tile& tile, const Backward& backward) {
  const int64_t begin = std::reduce(backward.sizes.begin(), backward.sizes.begin() + tile.group);
  const int64_t end = begin + backward.sizes[tile.group];
  if (tile.grouping == Grouping::m) {
    return tile.row >= begin && tile.row + tile.rows <= end && tile.out_row == tile.row &&
           tile.k_begin == 0 && tile.k_end == backward.n;
  }
  return tile.row % kKGroupedRowStep == 0 && tile.row + tile.rows <= backward.k &&
         tile.out_row == (tile.group * backward.k) + tile.row && tile.k_begin == begin && tile.k_end == end;
}

void expect_each_written(int times, const std::vector<Tile>& tiles, Grouping grouping, int64_t rows,
                         int columns) {
  const int64_t across = detail::divide_up(columns, kTileColumns);
  std::vector<int> writes(rows * across);
  for (const Tile& tile : tiles) {
    if (tile.grouping != grouping) continue;
    REQUIRE((tile.column % kTileColumns == 0 && tile.column < columns));
    for (int row = 0; row < tile.rows; ++row) {
      ++writes.at(((tile.out_row + row) * across) + (tile.column / kTileColumns));
    }
  }
  CHECK(std::ranges::count(writes, times) == std::ssize(writes));
}

CPU_TEST("Hopper schedule: tiles cover each output once, from their own group") {
  for_each_seed(200, [] {
    const int64_t rows = any_between(1, any_of(std::array{20, 700, 9000}));
    const int64_t wanted = any_between(1, 3);
    const Backward backward{.sizes = sizes_between(any_boundaries(rows, any_of(std::array{1, 2, 9, 40}))),
                            .k = static_cast<int>(any_between(1, any_of(std::array{70, 3000}))),
                            .n = static_cast<int>(any_between(1, 900)),
                            .wants_da = wanted != 1,
                            .wants_db = wanted != 2,
                            .clusters = any_of(std::array{1, 8, kClustersOfH100})};
    const std::vector<Tile> tiles = backward.tiles();
    CHECK(std::ranges::all_of(tiles, [&](const Tile& tile) {
      return tile.rows > 0 && tile.rows <= kMaxTileRows && reads_its_own_group(tile, backward);
    }));
    expect_each_written(backward.wants_da ? 1 : 0, tiles, Grouping::m, rows, backward.k);
    expect_each_written(backward.wants_db ? 1 : 0, tiles, Grouping::k,
                        std::ssize(backward.sizes) * backward.k, backward.n);
  });
}

CPU_TEST("Hopper schedule: a group's tiles are of nearly one height") {
  const Backward backward{.sizes = {513}, .k = 256, .n = 64, .wants_db = false, .clusters = 1};
  std::vector<int> heights;
  for (const Tile& tile : backward.tiles()) heights.push_back(tile.rows);
  CHECK(heights == std::vector{176, 176, 161});
}

CPU_TEST("Hopper schedule: small work is cut lower, up to a tile for each cluster") {
  const size_t tiles = Backward{.sizes = {1100, 900}, .k = 1024, .n = 64, .wants_db = false}.tiles().size();
  CHECK(tiles > kClustersOfH100 * 3 / 4);
  CHECK(tiles <= kClustersOfH100);
}

CPU_TEST(
    "Hopper schedule: a long group's gradient comes first and is cut lower, and a short one's comes last") {
  const std::vector<Tile> tiles = Backward{.sizes = {10, 20000, 30}, .k = 512, .n = 512}.tiles();
  CHECK((tiles.front().grouping == Grouping::k && tiles.front().group == 1 && tiles.front().rows == 64));
  CHECK((tiles.back().grouping == Grouping::k && tiles.back().group == 2 && tiles.back().rows == 256));
}

// The GPU tests of every height and of tall tiles count on this.
CPU_TEST("Hopper schedule: among many groups, one that fits a tile is not cut") {
  std::vector<int64_t> one_of_many(600);
  one_of_many[1] = 250;
  CHECK(Backward{.sizes = one_of_many, .k = 8, .n = 16500, .wants_db = false}.tiles().size() == 1);
  CHECK(
      Backward{.sizes = std::vector<int64_t>(320, 130), .k = 24, .n = 16, .wants_db = false}.tiles().size() ==
      320);
  CHECK(Backward{.sizes = std::vector<int64_t>(70, 16500), .k = 248, .n = 8, .wants_da = false}
            .tiles()
            .size() == 70);
}

}  // namespace
}  // namespace backreel::testing
