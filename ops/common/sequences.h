#pragma once

#include <algorithm>

#include "ops/common/index_view.h"
#include "ops/common/range.h"

namespace backreel::detail {

// How `tokens` rows are cut into `count` sequences: at the boundaries, or else evenly.
struct Sequences {
  IndexView boundaries;
  int64_t count, tokens;
  int64_t even_length;
  FaultSink bad_start, decreasing, bad_end;

  // Where a sequence starts, for 0 to `count`.
  BACKREEL_HOST_DEVICE int64_t start(int64_t sequence) const {
    return boundaries.at_or(sequence, sequence * even_length);
  }

  // Clamped to the tokens, even if the boundaries are invalid.
  BACKREEL_HOST_DEVICE Range range(int64_t sequence) const {
    if (boundaries.data == nullptr) return {start(sequence), start(sequence + 1)};
    return {std::max<int64_t>(boundaries[sequence], 0), std::min(boundaries[sequence + 1], tokens)};
  }

  BACKREEL_HOST_DEVICE int64_t sequence_of(int64_t token) const {
    if (boundaries.data == nullptr) return token / even_length;
    return partition_point(0, count - 1, [&](int64_t i) { return boundaries[i + 1] <= token; });
  }

  // For boundaries 0 to `count`. Returns whether this one is valid.
  BACKREEL_HOST_DEVICE bool check(int64_t i) const {
    const int64_t boundary = start(i);
    if (i == 0 && boundary != 0) {
      bad_start.raise(boundary);
    } else if (i > 0 && boundary < start(i - 1)) {
      decreasing.raise(i, boundary, start(i - 1));
    } else if (i == count && boundary != tokens) {
      bad_end.raise(tokens, boundary);
    } else {
      return true;
    }
    return false;
  }
};

}  // namespace backreel::detail
