#include "cuda/reduce/plan.h"

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::gpu::ReducePlan;

CPU_TEST("ReducePlan: every shape gets whole thread groups and a thread for each output") {
  constexpr std::array<int64_t, 9> kSizes{1, 2, 7, 32, 33, 255, 4096, 70000, 1 << 20};
  for_each_seed(300, [&] {
    const ReducePlan plan = ReducePlan::of(any_of(kSizes), any_of(kSizes) - 1, any_of(kSizes));
    CHECK(plan.lanes * plan.outputs_per_block() == ReducePlan::kThreads);
    REQUIRE(plan.splits >= 1);
    CHECK(plan.blocks() / plan.splits * plan.outputs_per_block() >= plan.outputs);
  });
}

CPU_TEST("ReducePlan: only a few long sums are split over blocks") {
  CHECK(ReducePlan::of(1, 1 << 24, 1).splits > 100);
  CHECK(ReducePlan::of(1, 16384, 1024).splits > 1);
  CHECK(ReducePlan::of(70000, 1024, 1).splits == 1);
  CHECK(ReducePlan::of(1, 100, 1).splits == 1);
}

}  // namespace
}  // namespace backreel::testing
