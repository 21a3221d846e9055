#include <algorithm>

#include "core/cpu/parallel.h"
#include "ops/attention/cpu/sparse_tasks.h"

// sparse_attention on the CPU. The kernels are in sparse.h.
namespace backreel::detail {
namespace {

void run_lists(const SparseAttentionParams& params, const SparseAttentionBackwardParams* backward,
               Range lists, int64_t block_heads) {
  const cpu::SparseTasks all{params, backward, block_heads, {}};
  const int64_t first = lists.begin * all.blocks();
  const int64_t products = (params.count + 1) * (params.width + params.value_width) * block_heads;
  cpu::parallel_for(lists.size() * all.blocks(), cpu::grain_for(products / 8),
                    [&](int64_t begin, int64_t end) {
                      cpu::SparseTasks tasks = all;
                      tasks.numbers = {first + begin, first + end};
                      cpu::visit_vector_level([&](auto level) { attend(level, tasks); });
                    });
}

}  // namespace

void SparseAttentionParams::run(Cpu /*cpu*/) const {
  constexpr int64_t kMaxBlockHeads = 32;  // Enough to repay the widening of the keys.
  run_lists(*this, nullptr, {0, lists()}, std::min(heads_per_group(), kMaxBlockHeads));
}

// A pair's terms are summed over all its heads, so a list is one task.
void SparseAttentionBackwardParams::run(Cpu /*cpu*/) const {
  run_lists(forward, this, lists, forward.heads_per_group());
}

}  // namespace backreel::detail
