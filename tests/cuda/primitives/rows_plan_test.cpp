#include "cuda/primitives/rows_plan.h"

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

CPU_TEST("row plan: every shape gets whole thread groups, whose registers hold only what fits") {
  using detail::gpu::rows::Plan;
  for_each_seed(500, [&] {
    const int64_t width = any_between(1, 40) << any_between(0, 14);
    const int bytes = any_of(std::array{2, 4, 8});
    const bool has_many_operands = any_bool();
    const Plan plan =
        Plan::of(any_between(1, 1 << any_between(0, 20)), width, bytes, any_bool(), 1, has_many_operands);
    if (has_many_operands) {
      CHECK((plan.access == Plan::Access::register_pack || plan.access == Plan::Access::streamed_elements));
      CHECK((plan.threads <= 256 && !plan.merges_in_block));
    }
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

CPU_TEST("row plan: a thread group keeps to one weight row, and the partial sums stay small") {
  using detail::gpu::rows::Plan;
  for_each_seed(500, [&] {
    const int64_t width = any_between(1, 40) << any_between(0, 8);
    const int64_t weight_rows = any_between(1, 1 << any_between(0, 18));
    const int64_t rows = weight_rows * any_between(1, 1 << any_between(0, 16));
    const Plan plan = Plan::of(rows, width, any_of(std::array{2, 4, 8}), true, weight_rows, any_bool());
    const int64_t spare = (plan.blocks * (plan.threads / plan.group_size)) - plan.groups;
    CHECK((plan.groups % weight_rows == 0 && plan.partial_rows() % weight_rows == 0));
    CHECK((plan.groups == weight_rows || plan.groups * plan.group_size <= 1 << 17));
    CHECK((spare >= 0 && spare * plan.group_size < plan.threads));
    // The kernel lets a spare group into its loop only where there is no row left for it.
    if (plan.merges_in_block) CHECK((spare == 0 || plan.groups == rows));
  });
}

}  // namespace
}  // namespace backreel::testing
