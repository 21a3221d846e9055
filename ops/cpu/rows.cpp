#include <algorithm>
#include <array>

#include "cpu/parallel.h"
#include "cross_entropy_kernel.h"
#include "rms_norm_kernel.h"
#include "softmax_kernel.h"

namespace backreel::detail {
namespace {

// A team of one thread.
struct Solo {
  int64_t width;

  static bool is_leader() { return true; }

  void for_each(const auto& body) const {
    for (int64_t i = 0; i < width; ++i) body(i);
  }

  // Four running sums hide the adder's latency.
  double sum(const auto& term) const {
    std::array<double, 4> sums{};
    int64_t i = 0;
    for (; i + 4 <= width; i += 4) {
      for (int64_t lane = 0; lane < 4; ++lane) sums[lane] += term(i + lane);
    }
    for (; i < width; ++i) sums[0] += term(i);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  auto max(const auto& term) const {
    auto peak = term(0);
    for (int64_t i = 1; i < width; ++i) peak = std::max(peak, term(i));
    return peak;
  }
};

}  // namespace

template <class Family>
void RowKernel<Family>::run(Cpu /*cpu*/) const {
  visit([this](const auto& function) {
    cpu::parallel_for_each(rows, 4 * width,
                           [function, team = Solo{width}](int64_t row) { function(team, row); });
  });
}

template void RowKernel<Softmax>::run(Cpu) const;
template void RowKernel<SoftmaxGradient>::run(Cpu) const;
template void RowKernel<CrossEntropy>::run(Cpu) const;
template void RowKernel<CrossEntropyGradient>::run(Cpu) const;
template void RowKernel<RmsNorm>::run(Cpu) const;
template void RowKernel<RmsNormGradient>::run(Cpu) const;

}  // namespace backreel::detail
