#include <algorithm>

#include "core/cpu/map.h"
#include "ops/elementwise/swiglu_params.h"

namespace backreel::detail {
namespace {

template <class T>
void differentiate(const SwigluGradientParams& params, int64_t row, int64_t column, int64_t length) {
  const T* dy = params.grad_output.at<T>(row, column);
  const T* gate = params.gate.at<T>(row, column);
  const T* up = params.up.at<T>(row, column);
  T* grad_gate = params.grad_gate.at<T>(row, column);
  T* grad_up = params.grad_up.at<T>(row, column);
  BACKREEL_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < length; ++i) {
    const auto grads = SwigluGradientParams::gradients(widen(dy[i]), widen(gate[i]), widen(up[i]));
    grad_gate[i] = convert<T>(grads.of_gate);
    grad_up[i] = convert<T>(grads.of_up);
  }
}

}  // namespace

template void MapParams<Swiglu>::run(Cpu) const;

void SwigluGradientParams::run(Cpu /*cpu*/) const {
  visit_float(dtype, [&]<class T>() {
    cpu::parallel_for(rows * width, cpu::grain_for(1), [&](int64_t begin, int64_t end) {
      cpu::vectorised<cpu::kIsF32<Wide<T>>>([params = *this, begin, end] {
        for (int64_t first = begin; first < end;) {
          const int64_t column = first % params.width;
          const int64_t length = std::min(params.width - column, end - first);
          differentiate<T>(params, first / params.width, column, length);
          first += length;
        }
      });
    });
  });
}

}  // namespace backreel::detail
