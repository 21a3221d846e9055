#include "core/cpu/parallel.h"
#include "core/cpu/tasks.h"
#include "ops/topk/cpu/kernels.h"

namespace backreel::detail {

void TopKParams::run(Cpu /*cpu*/) const {
  constexpr int64_t kRowOverhead = 128;  // In scores.
  int64_t grain = cpu::grain_for(length + kRowOverhead);
  // Rows that share cache lines are best read together.
  const int64_t rows_per_thread = rows() / cpu::available_threads();
  grain = std::max(grain, std::min({inner, cpu::kMaxRowsCopied, rows_per_thread}));
  cpu::parallel_for(rows(), grain, [&](int64_t begin, int64_t end) {
    cpu::visit_vector_level([&](auto level) { select_by_filter(level, *this, {begin, end}); });
  });
}

}  // namespace backreel::detail
