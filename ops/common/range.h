#pragma once

#include <cstdint>

#include "core/kernels/host_device.h"

namespace backreel::detail {

struct Range {
  int64_t begin, end;

  BACKREEL_HOST_DEVICE int64_t size() const { return end - begin; }
  BACKREEL_HOST_DEVICE bool contains(int64_t position) const { return position >= begin && position < end; }
  // To [begin, end]. Unlike std::clamp it takes no references, which would spill to local memory.
  BACKREEL_HOST_DEVICE int64_t clamp(int64_t position) const {
    if (position < begin) return begin;
    return position < end ? position : end;
  }
};

// The first position in [begin, end) at which `is_before` is false. It stays in range for unsorted data too.
template <class Predicate>
BACKREEL_HOST_DEVICE int64_t partition_point(int64_t begin, int64_t end, const Predicate& is_before) {
  while (begin < end) {
    const int64_t middle = begin + ((end - begin) >> 1);
    if (is_before(middle)) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

}  // namespace backreel::detail
