#include <cstring>

#include "core/cpu/parallel.h"
#include "core/kernels/visit_dtype.h"
#include "ops/common/range.h"
#include "ops/indexing/gather_params.h"

namespace backreel::detail {
namespace {

// Counters stand in for the divisions of Picking::table_run(), which would cost more than the elements.
template <class Bits>
void gather_elements(const GatherParams params, Range elements) {
  const Picking& picking = params.picking;
  const int64_t inner = picking.inner;
  int64_t column = elements.begin % inner;
  int64_t pick = elements.begin / inner % picking.picks;
  int64_t slab = elements.begin / inner / picking.picks;
  for (int64_t i = elements.begin; i < elements.end; ++i) {
    const int64_t row = (slab * picking.indices.limit) + picking.indices[picking.per_element ? i : pick];
    static_cast<Bits*>(params.picked)[i] = static_cast<const Bits*>(params.table)[(row * inner) + column];
    if (++column < inner) continue;
    column = 0;
    if (++pick < picking.picks) continue;
    pick = 0;
    ++slab;
  }
}

}  // namespace

void GatherParams::run(Cpu /*cpu*/) const {
  constexpr int64_t kMinCopiedRun = 8;
  const int64_t length = picking.run_length();
  if (length < kMinCopiedRun) {
    return visit_bits(dtype, [&]<class Bits>() {
      cpu::parallel_for(picking.runs() * length, cpu::grain_for(8),
                        [&](int64_t begin, int64_t end) { gather_elements<Bits>(*this, {begin, end}); });
    });
  }
  const int64_t run_bytes = length * static_cast<int64_t>(element_size(dtype));
  cpu::parallel_for_each(picking.runs(), length, [&](int64_t run) {
    std::memcpy(static_cast<char*>(picked) + (run * run_bytes),
                static_cast<const char*>(table) + (picking.table_run(run) * run_bytes), run_bytes);
  });
}

}  // namespace backreel::detail
