#include "tests/support/host_heap.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// For forward and backward together. The division drops what a pass allocates once.
int64_t allocations_per_op(const std::function<Tensor(const Tensor&)>& op) {
  constexpr int64_t kLength = 1000;
  Tensor y = leaf(ones({16}));
  const int64_t before = host_heap::allocations();
  for (int64_t i = 0; i < kLength; ++i) y = op(y);
  sum(y).backward();
  return (host_heap::allocations() - before) / kLength;
}

// A result takes two, its record one, and the list of gradients one.
CPU_TEST("tape: a small op makes few heap allocations") {
  const Tensor constant = ones({16});
  const Tensor tracked = leaf(constant);
  CHECK(allocations_per_op([&](const Tensor& y) { return y * constant; }) == 4);
  // The closure holds the number.
  CHECK(allocations_per_op([](const Tensor& y) { return y * 2; }) == 5);
  // The second gradient is added to the accumulated one, in place.
  CHECK(allocations_per_op([&](const Tensor& y) { return y * tracked; }) == 4);
}

}  // namespace
}  // namespace backreel::testing
