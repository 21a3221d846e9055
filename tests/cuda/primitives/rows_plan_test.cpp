#include "cuda/primitives/rows_plan.h"

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

CPU_TEST("row plan: every shape gets whole thread groups, whose registers hold only what fits") {
  using detail::gpu::rows::Plan;
  for_each_seed(500, [&] {
    const int64_t width = any_between(1, 40) << any_between(0, 14);
    const int bytes = any_of(std::array{2, 4, 8});
    const Plan plan = Plan::of(any_between(1, 1 << any_between(0, 20)), width, bytes, any_bool());
    CHECK(plan.blocks >= 1);
    CHECK((plan.group_size <= 32 ? plan.threads % 32 == 0 : plan.threads == plan.group_size));
    CHECK(plan.threads <= 1024);
    if (plan.access != Plan::Access::streamed_elements) CHECK(width * bytes % 16 == 0);
    if (plan.access == Plan::Access::register_pack) CHECK(plan.group_size * 16 >= width * bytes);
    if (plan.in_registers()) CHECK(plan.threads <= 256);
    if (plan.access == Plan::Access::register_packs) {
      CHECK(plan.group_size * detail::gpu::rows::kRegisterPacks * 16 >= width * bytes);
    }
  });
}

}  // namespace
}  // namespace backreel::testing
