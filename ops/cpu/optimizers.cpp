#include "cpu/parallel.h"
#include "cpu/vectorised.h"
#include "optimizer_kernel.h"

namespace backreel::detail {
namespace {

template <class T, class Grad, int Averages, class Rule>
void update_range(const Update<Rule>& update, Range range) {
  using W = Wide<T>;
  T* parameter = static_cast<T*>(update.parameter);
  const auto* grad = static_cast<const Grad*>(update.grad);
  BACKREEL_INDEPENDENT_ITERATIONS
  for (int64_t i = range.begin; i < range.end; ++i) {
    W weight = widen(parameter[i]);
    if constexpr (NarrowFloat<T>) weight = current_weight(parameter[i], update.master[i]);
    std::array<W, 2> averages{};
    for (int n = 0; n < Averages; ++n) averages[n] = static_cast<W*>(update.averages[n])[i];
    weight = update.rule(weight, widen(grad[i]), averages[0], averages[1]);
    for (int n = 0; n < Averages; ++n) static_cast<W*>(update.averages[n])[i] = averages[n];
    if constexpr (NarrowFloat<T>) update.master[i] = weight;
    parameter[i] = convert<T>(weight);
  }
}

}  // namespace

template <class Rule>
void UpdateKernel<Rule>::run(Cpu /*cpu*/) const {
  cpu::parallel_for_each(pieces, kPiece, [this](int64_t piece) {
    const Update<Rule>& update = update_of(piece);
    const Range range = elements_of(update, piece);
    update.visit([&]<class T, class Grad>() {
      cpu::vectorised<cpu::kIsF32<T>>([update, range] {
        if constexpr (std::is_same_v<Rule, AdamWRule>) {
          update_range<T, Grad, 2>(update, range);
        } else {
          update.averages[0] != nullptr ? update_range<T, Grad, 1>(update, range)
                                        : update_range<T, Grad, 0>(update, range);
        }
      });
    });
  });
}

template void UpdateKernel<SgdRule>::run(Cpu) const;
template void UpdateKernel<AdamWRule>::run(Cpu) const;

}  // namespace backreel::detail
