// What the tests of the Hopper GEMMs' schedules share.
#pragma once

#include <cstdint>
#include <vector>

#include "cuda/gemm/sm90/schedule.h"

namespace backreel::testing {

inline constexpr int kClustersOfH100 = 66;

// In the order in which the kernel takes them.
auto tiles_of(const auto& schedule, const std::vector<int64_t>& sizes) {
  std::vector<decltype(schedule.tile({}, 0, {}, 0))> tiles;
  for (auto pass = schedule.first_pass(); pass != schedule.end_pass(); pass = next(pass)) {
    detail::Range rows{0, 0};
    for (int group = 0; group < std::ssize(sizes); ++group) {
      rows = {rows.end, rows.end + sizes[group]};
      for (int i = 0; i < schedule.tile_count(pass, rows); ++i) {
        tiles.push_back(schedule.tile(pass, group, rows, i));
      }
    }
  }
  return tiles;
}

}  // namespace backreel::testing
