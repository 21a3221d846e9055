#pragma once

#include <algorithm>
#include <cstdint>

namespace backreel::detail::cpu {

void run_chunks(int64_t count, int64_t grain, const void* body, void (*call)(const void*, int64_t, int64_t));

// Calls body(begin, end) on chunks of `grain` items that cover [0, count), on several threads. The chunks
// do not depend on the number of threads, so neither do results. An exception reaches the caller.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  run_chunks(count, grain, &body, [](const void* erased, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(erased))(begin, end);
  });
}

// The grain size that amortizes the cost of a task, for items of `elements` elements each.
constexpr int64_t grain_for(int64_t elements) {
  return std::max<int64_t>(16384 / std::max<int64_t>(elements, 1), 1);
}

// Calls body(i) for each of `count` items that cost about `elements` elements each.
template <class Body>
void parallel_for_each(int64_t count, int64_t elements, const Body& body) {
  parallel_for(count, grain_for(elements), [&body](int64_t begin, int64_t end) {
    const Body local = body;  // No store can change a copy, so its fields stay in registers.
    for (int64_t i = begin; i < end; ++i) local(i);
  });
}

}  // namespace backreel::detail::cpu
