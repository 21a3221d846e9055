#include "core/cpu/parallel.h"
#include "core/kernels/visit_dtype.h"
#include "ops/attention/kv_cache_params.h"

namespace backreel::detail {

void AppendToCacheParams::run(Cpu /*cpu*/) const {
  visit_bits(dtype, [this]<class T>() {
    cpu::parallel_for_each(rows(), width, [this](int64_t row) { copy<T>(row, 0, width); });
  });
}

}  // namespace backreel::detail
