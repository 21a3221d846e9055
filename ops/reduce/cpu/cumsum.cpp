#include <array>

#include "core/cpu/parallel.h"
#include "ops/reduce/cumsum_params.h"

namespace backreel::detail {

// A task takes a strip of columns through all positions, so it reads whole cache lines.
void CumsumParams::run(Cpu /*cpu*/) const {
  constexpr int64_t kStrip = 64;
  const int64_t strips = divide_up(inner, kStrip);
  visit([&]<class T>() {
    cpu::parallel_for_each(outer * strips, length * std::min(inner, kStrip), [&](int64_t task) {
      const int64_t first = task % strips * kStrip;
      const int64_t columns = std::min(inner - first, int64_t{kStrip});
      std::array<Total<T>, kStrip> totals;
      std::fill_n(totals.begin(), columns, 0);
      for (int64_t step = 0; step < length; ++step) {
        const int64_t start = offset(task / strips, step, first);
        for (int64_t i = 0; i < columns; ++i) {
          totals[i] += widen(static_cast<const T*>(in)[start + i]);
          static_cast<T*>(out)[start + i] = convert<T>(totals[i]);
        }
      }
    });
  });
}

}  // namespace backreel::detail
