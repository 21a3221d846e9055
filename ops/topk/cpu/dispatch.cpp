#include "core/cpu/parallel.h"
#include "core/cpu/tasks.h"
#include "ops/common/kernel_override.h"
#include "ops/topk/cpu/kernels.h"

namespace backreel::detail {

void TopKParams::run(Cpu /*cpu*/) const {
  constexpr int64_t kElementsARowCosts = 128;
  const bool filters = may_take_tuned_kernel() && std::min(k, length) <= cpu::kMaxFilteredK;
  int64_t grain = cpu::grain_for(length + kElementsARowCosts);
  // Rows that share cache lines are best read together.
  const int64_t rows_for_each_thread = rows() / cpu::available_threads();
  grain = std::max(grain, std::min({inner, cpu::kBundledRows, rows_for_each_thread}));
  cpu::parallel_for(rows(), grain, [&](int64_t begin, int64_t end) {
    if (!filters) return cpu::select_by_radix(*this, {begin, end});
    cpu::visit_vector_level([&](auto level) { select_by_filter(level, *this, {begin, end}); });
  });
}

}  // namespace backreel::detail
