#pragma once

#include <algorithm>

#include "ops/common/range.h"

namespace backreel::detail {

constexpr int64_t kListChunk = 4096;

// An empty tensor gets a chunk too, so that every entry has a first chunk.
constexpr int64_t chunks_for(int64_t elements) {
  return std::max<int64_t>(divide_up(elements, kListChunk), 1);
}

// Multi-tensor apply: dense tensors for one launch, split into chunks that are numbered across the list. An
// entry has `elements` and `first_chunk`.
template <class Entry>
struct TensorList {
  Entry* entries;  // In the device's memory.
  int64_t count, chunks;

  BACKREEL_HOST_DEVICE Entry& entry_of(int64_t chunk) const {
    return entries[partition_point(1, count, [&](int64_t i) { return entries[i].first_chunk <= chunk; }) - 1];
  }
  static BACKREEL_HOST_DEVICE Range elements_of(const Entry& entry, int64_t chunk) {
    const int64_t begin = (chunk - entry.first_chunk) * kListChunk;
    return {begin, std::min(begin + kListChunk, int64_t{entry.elements})};
  }
};

}  // namespace backreel::detail
