#include <algorithm>
#include <cstring>
#include <vector>

#include "convert.h"
#include "cpu/parallel.h"
#include "gather_kernel.h"
#include "visit_dtype.h"

namespace backreel::detail {

void GatherKernel::run(Cpu /*cpu*/) const {
  const int64_t run_bytes = picking.run_length() * static_cast<int64_t>(element_size(dtype));
  cpu::parallel_for_each(picking.runs(), picking.run_length(), [&](int64_t run) {
    std::memcpy(static_cast<char*>(picked) + (run * run_bytes),
                static_cast<const char*>(table) + (picking.table_run(run) * run_bytes), run_bytes);
  });
}

// On one thread, which fixes the order of the sums.
void ScatterAddKernel::run(Cpu /*cpu*/) const {
  visit_float(dtype, [this]<class T>() {
    const bool is_narrow = table_dtype != dtype_of<Wide<T>>();
    std::vector<Wide<T>> wide_table(is_narrow ? picking.outer * picking.indices.limit * picking.inner : 0);
    Wide<T>* all_sums = is_narrow ? wide_table.data() : static_cast<Wide<T>*>(table);
    const int64_t length = picking.run_length();
    for (int64_t run = 0; run < picking.runs(); ++run) {
      const T* terms = static_cast<const T*>(picked) + (run * length);
      Wide<T>* sums = all_sums + (picking.table_run(run) * length);
      for (int64_t i = 0; i < length; ++i) sums[i] += widen(terms[i]);
    }
    std::ranges::transform(wide_table, static_cast<T*>(table), convert<T, Wide<T>>);
  });
}

}  // namespace backreel::detail
