#include <cstdlib>
#include <new>

#include "testing.h"

// AddressSanitizer has an operator new of its own, whose checks would be lost.
#ifndef __SANITIZE_ADDRESS__

namespace {

thread_local size_t allocations = 0;

}  // namespace

void* operator new(size_t bytes) {
  ++allocations;
  if (void* block = std::malloc(std::max<size_t>(bytes, 1))) return block;
  throw std::bad_alloc();
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t /*bytes*/) noexcept { std::free(block); }

namespace backreel::testing {
namespace {

// For forward and backward together. The division drops what a pass allocates once.
size_t allocations_per_op(const std::function<Tensor(const Tensor&)>& op) {
  constexpr size_t kLength = 1000;
  Tensor y = leaf(ones({16}));
  const size_t before = allocations;
  for (size_t i = 0; i < kLength; ++i) y = op(y);
  sum(y).backward();
  return (allocations - before) / kLength;
}

// A result takes two, its record one, and the list of gradients one.
CPU_TEST("tape: a small op makes few heap allocations") {
  const Tensor constant = ones({16});
  const Tensor tracked = leaf(constant);
  CHECK(allocations_per_op([&](const Tensor& y) { return y * constant; }) == 4);
  // The closure holds the number.
  CHECK(allocations_per_op([](const Tensor& y) { return y * 2; }) == 5);
  // The second gradient is added to the sum so far, in place.
  CHECK(allocations_per_op([&](const Tensor& y) { return y * tracked; }) == 4);
}

}  // namespace
}  // namespace backreel::testing

#endif
