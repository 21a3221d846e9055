#pragma once

#include "core/cpu/vector_level.h"
#include "core/cpu/workspace.h"
#include "ops/nearest/cpu/bound.h"

// How packed points lie in memory: in a thread's scratch, or in the bytes of a KnnIndex.
namespace backreel::detail::cpu {

// A multiple of every level's panel, and the number of scores that are compared with a threshold at once.
constexpr int64_t kPointGroup = 64;

// A point's words in its panel: a bias, and the features in pairs.
constexpr int64_t words_per_point(int64_t features) { return 1 + divide_up(features, 2); }

template <class Word>
struct PackedPoints {
  Word* panels;
  Word* copies;  // For each point, a lower bound on the identical ones before it. Padded by a group.

  PackedPoints from(int64_t point, int64_t features) const {
    return {panels + (point * words_per_point(features)), copies + point};
  }
};

// The start of an index's bytes. The centre, the panels and the copies follow.
struct PreparedHeader {
  IntegerBound bound;
  VectorLevel level;  // Which decides the width of a panel.
};

// Offsets in bytes.
struct PreparedLayout {
  int64_t centre = round_up(sizeof(PreparedHeader), 64), panels, copies, end;

  PreparedLayout(int64_t points, int64_t features)
      : panels(centre + (8 * padded(features))),
        copies(panels + (4 * round_up(points, kPointGroup) * words_per_point(features))),
        end(copies + (4 * (points + kPointGroup))) {}
};

}  // namespace backreel::detail::cpu
