#include "ops/nearest/cpu/plan.h"

namespace backreel::detail {

void NearestParams::run(Cpu /*cpu*/) const {
  cpu::SearchPlan plan(*this);
  cpu::visit_vector_level([&](auto level) {
    cpu::share_tasks(plan.tasks(), plan.threads(), [&](cpu::Tasks& tasks) { search(level, plan, tasks); });
  });
  plan.merge_parts();
}

void PrepareParams::run(Cpu /*cpu*/) const {
  if (!cpu::SearchPlan::can_filter(features) || points < cpu::SearchPlan::kMinFilteredPoints) return;
  cpu::visit_vector_level([&](auto level) { prepare(level, *this); });
}

}  // namespace backreel::detail
