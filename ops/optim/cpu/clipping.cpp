#include "core/cpu/parallel.h"
#include "core/cpu/vectorised.h"
#include "ops/common/cpu/lanes.h"
#include "ops/optim/clipping_params.h"

namespace backreel::detail {

void SumSquaresParams::run(Cpu /*cpu*/) const {
  cpu::parallel_for_each(chunks, kListChunk, [this](int64_t chunk) {
    const ListedGradient& grad = entry_of(chunk);
    const Range range = elements_of(grad, chunk);
    grad.visit([&]<class T>() {
      by_chunk[chunk] = SumOfSquares::from([&](double scale) {
        double total = 0;
        cpu::vectorised<!std::is_same_v<T, double>>(
            [first = static_cast<const T*>(grad.data) + range.begin, range, scale, &total] {
              total = cpu::sum_in_lanes<double>(range.size(), [&](int64_t i) {
                const double value = widen(first[i]) * scale;
                return value * value;
              });
            });
        return total;
      });
    });
  });
}

void ClipParams::run(Cpu /*cpu*/) const {
  *clipping.norm = clipping.total->norm();
  const double scale = clipping.factor();
  if (scale == 1) return;
  cpu::parallel_for_each(chunks, kListChunk, [this, scale](int64_t chunk) {
    const ListedGradient& grad = entry_of(chunk);
    grad.visit([&]<class T>() {
      cpu::vectorised<!std::is_same_v<T, double>>(
          [values = static_cast<T*>(grad.data), range = elements_of(grad, chunk), scale] {
            for (int64_t i = range.begin; i < range.end; ++i) {
              values[i] = convert<T>(widen(values[i]) * scale);
            }
          });
    });
  });
}

}  // namespace backreel::detail
