#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace backreel::detail {

// The ready position of a gradient that no rank has.
constexpr int64_t kNever = -1;

// Positions in the list of parameters.
using Bucket = std::vector<size_t>;

// Takes the gradients as they become ready, and closes a bucket once it holds `bucket_bytes`.
inline std::vector<Bucket> plan_buckets(std::span<const int64_t> ready_at, std::span<const size_t> bytes,
                                        size_t bucket_bytes) {
  std::vector<std::pair<int64_t, size_t>> order;
  for (size_t i = 0; i < ready_at.size(); ++i) {
    if (ready_at[i] != kNever) order.emplace_back(ready_at[i], i);
  }
  std::ranges::sort(order);

  std::vector<Bucket> buckets;
  size_t held = bucket_bytes;
  for (const auto& [position, i] : order) {
    if (held >= bucket_bytes) {
      buckets.emplace_back();
      held = 0;
    }
    buckets.back().push_back(i);
    held += bytes[i];
  }
  return buckets;
}

}  // namespace backreel::detail
