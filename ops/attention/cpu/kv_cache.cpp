#include "core/cpu/parallel.h"
#include "core/kernels/visit_dtype.h"
#include "ops/attention/kv_cache_params.h"

namespace backreel::detail {

void AppendToCacheParams::run(Cpu /*cpu*/) const {
  visit_bits(dtype, [this]<class T>() {
    for (const CacheAppend& append : appends) {
      cpu::parallel_for_each(append.rows(), append.width, [&](int64_t index) {
        const auto row = append.locate<T>(index);
        T* const to = append.destination(row);
        if (to == nullptr) return;
        for (int64_t i = 0; i < append.width; ++i) {
          to[i * append.cache.strides[3]] = row.from[i * append.x.strides[3]];
        }
      });
    }
  });
}

}  // namespace backreel::detail
