#include "core/cpu/parallel.h"
#include "ops/topk/cpu/indexer.h"

namespace backreel::detail {

void IndexerParams::run(Cpu /*cpu*/) const {
  const cpu::IndexerTasks tasks(*this);
  const int64_t products = tasks.queries * heads * std::min(keys, cpu::IndexerTasks::kKeys) * width;
  constexpr int64_t kProductsPerElement = 8;  // In the time that an elementwise op takes for one.
  const int64_t grain = cpu::grain_for(products / kProductsPerElement);
  cpu::parallel_for(batch * tasks.query_blocks * tasks.key_blocks, grain, [&](int64_t begin, int64_t end) {
    cpu::visit_vector_level([&](auto level) { score_blocks(level, *this, {begin, end}); });
  });
}

}  // namespace backreel::detail
