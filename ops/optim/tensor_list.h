#pragma once

#include <algorithm>

#include "ops/common/range.h"

namespace backreel::detail {

constexpr int64_t kListPiece = 4096;

// An empty tensor has one too, so that each has a first.
constexpr int64_t pieces_for(int64_t elements) {
  return std::max<int64_t>(divide_up(elements, kListPiece), 1);
}

// Dense tensors for one launch, cut into pieces that are numbered through. An entry has its `elements` and
// its `first_piece`.
template <class Entry>
struct TensorList {
  Entry* entries;  // In the device's memory.
  int64_t count, pieces;

  BACKREEL_HOST_DEVICE Entry& entry_of(int64_t piece) const {
    return entries[partition_point(1, count, [&](int64_t i) { return entries[i].first_piece <= piece; }) - 1];
  }
  static BACKREEL_HOST_DEVICE Range elements_of(const Entry& entry, int64_t piece) {
    const int64_t begin = (piece - entry.first_piece) * kListPiece;
    return {begin, std::min(begin + kListPiece, int64_t{entry.elements})};
  }
};

}  // namespace backreel::detail
