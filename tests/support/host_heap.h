#pragma once

#include <cstdint>

// The test program has an operator new of its own, which serves all threads.
namespace backreel::testing::host_heap {

// Counts since the program began.
int64_t allocations();
int64_t live_allocations();

// Called before each allocation, and may throw in its place. Change it only while no op is running.
inline void (*before_each_allocation)() = nullptr;

}  // namespace backreel::testing::host_heap
