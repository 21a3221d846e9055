#include <algorithm>
#include <numeric>
#include <vector>

#include "routing_kernel.h"

namespace backreel::detail {

// A counting sort.
void RoutingKernel::run(Cpu /*cpu*/) const {
  std::fill_n(batch_sizes, experts.limit, 0);
  for (int64_t slot = 0; slot < slots; ++slot) ++batch_sizes[experts[slot]];
  std::vector<int64_t> next_row(experts.limit);
  std::exclusive_scan(batch_sizes, batch_sizes + experts.limit, next_row.begin(), int64_t{0});
  for (int64_t slot = 0; slot < slots; ++slot) place(slot, next_row[experts[slot]]++);
}

}  // namespace backreel::detail
