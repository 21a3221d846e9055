#include "cpu/parallel.h"
#include "kernel_choice.h"
#include "topk/selection.h"

namespace backreel::detail {

void TopKKernel::run(Cpu /*cpu*/) const {
  constexpr int64_t kElementsARowCosts = 128;
  const bool filters = kernel_choice != KernelChoice::plain && std::min(k, length) <= cpu::kMostFilteredK;
  cpu::parallel_for(rows(), cpu::grain_for(length + kElementsARowCosts), [&](int64_t begin, int64_t end) {
    if (!filters) return cpu::select_by_radix(*this, {begin, end});
    cpu::visit_vector_level([&](auto level) { select_by_filter(level, *this, {begin, end}); });
  });
}

}  // namespace backreel::detail
