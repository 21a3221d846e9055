#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/parallel.h"
#include "routing_kernel.h"

namespace backreel::detail {

// A counting sort.
void RoutingKernel::run(Cpu /*cpu*/) const {
  std::fill_n(batch_sizes, experts.limit, 0);
  for (int64_t slot = 0; slot < slots; ++slot) ++batch_sizes[experts[slot]];
  std::vector<int64_t> next_row(experts.limit);
  std::exclusive_scan(batch_sizes, batch_sizes + experts.limit, next_row.begin(), int64_t{0});
  for (int64_t slot = 0; slot < slots; ++slot) row_of_slot[slot] = next_row[experts[slot]]++;
}

void CollectRowsKernel::run(Cpu /*cpu*/) const {
  visit_float(dtype, [this]<class T>() {
    cpu::parallel_for(tokens, cpu::grain_for(width * slots.choices), [this](int64_t begin, int64_t end) {
      std::vector<Wide<T>> sums(width);
      for (int64_t token = begin; token < end; ++token) {
        std::ranges::fill(sums, 0);
        const auto add = [&](const void* matrix, int64_t row, Wide<T> weight) {
          const T* terms = static_cast<const T*>(matrix) + (row * width);
          for (int64_t i = 0; i < std::ssize(sums); ++i) sums[i] += weight * widen(terms[i]);
        };
        for (int64_t slot = token * slots.choices; slot < (token + 1) * slots.choices; ++slot) {
          add(rows, slots.row_of[slot], slots.weight<T>(slot));
        }
        if (addend != nullptr) add(addend, token, 1);
        std::ranges::transform(sums, static_cast<T*>(out) + (token * width), convert<T, Wide<T>>);
      }
    });
  });
}

}  // namespace backreel::detail
