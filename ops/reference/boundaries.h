#pragma once

#include <algorithm>
#include <vector>

#include "ops/reference/host_values.h"

namespace backreel::reference {

// Where each sequence of `tokens` [B, T, ...] starts among its B * T tokens, and where the last one ends.
inline std::vector<int64_t> boundaries_of(const Checks& check, const Tensor& tokens,
                                          const Tensor& cu_seqlens) {
  const int64_t length = tokens.size(1);
  std::vector<int64_t> boundaries;
  if (!cu_seqlens.defined()) {
    for (int64_t sequence = 0; sequence <= tokens.size(0); ++sequence) {
      boundaries.push_back(sequence * length);
    }
    return boundaries;
  }
  boundaries = integers(check, "cu_seqlens", cu_seqlens, {cu_seqlens.numel()});
  check.that(tokens.size(0) == 1, "with cu_seqlens B must be 1, but the tokens are ", about(tokens));
  check.that(!boundaries.empty() && boundaries.front() == 0 && boundaries.back() == length &&
                 std::ranges::is_sorted(boundaries),
             "cu_seqlens must rise from 0 to ", length, ", but is ", cu_seqlens);
  return boundaries;
}

}  // namespace backreel::reference
