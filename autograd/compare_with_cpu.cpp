#include <backreel/check.h>

#include <algorithm>
#include <cmath>

#include "trial.h"

namespace backreel {
namespace {

using namespace detail;

// A few roundings' worth: room for a short chain of ops, but well below a 5% fault.
double precision_of(const Tensor& tensor) {
  if (!tensor.defined() || !is_arithmetic_float(tensor.dtype())) return 0;
  switch (tensor.dtype()) {
    case bf16: return 0.025;
    case f16: return 0.004;
    case f32: return 1e-4;
    default: return 1e-10;
  }
}

// The root mean square of the finite elements.
double typical_size(const Tensor& values) {
  double squares = 0;
  for (const double value : values.to_vector<double>()) squares += std::isfinite(value) ? value * value : 0;
  return std::sqrt(squares / static_cast<double>(std::max<int64_t>(values.numel(), 1)));
}

// A sum's error follows the size of its terms, not of its result, so small elements get an allowance
// from the typical one. Where even that is rounding noise, the true answer is zero and sets no scale.
Tolerance tolerance_for(const Tensor& expected, double precision) {
  const double typical = typical_size(expected);
  const bool cancels_out = typical > 0 && typical < 1e-14;
  return {.rtol = precision, .atol = precision * (cancels_out ? 1 : typical)};
}

}  // namespace

CheckReport compare_with_cpu(const Function& function, const Tensors& inputs) {
  const Trial trial(Checks("compare_with_cpu"), function, inputs);
  const Trial::Outcome actual = trial.forward_and_backward(inputs);

  double precision = precision_of(actual.output);
  Tensors wide;
  for (const Tensor& input : inputs) {
    precision = std::max(precision, precision_of(input));
    wide.push_back(widened_copy(input, Device::cpu()));
  }

  Trial::Outcome expected;
  try {
    expected = trial.forward_and_backward(wide, actual.grad_output);
  } catch (const Error& error) {
    trial.fail_with_converted_inputs("on the CPU in f64", error);
  }

  CheckReport report;
  report.add("output", actual.output, expected.output, tolerance_for(expected.output, precision));
  for (size_t i = 0; i < actual.grads.size(); ++i) {
    report.add(gradient_name(trial.checked()[i]), actual.grads[i], expected.grads[i],
               tolerance_for(expected.grads[i], precision));
  }
  return report;
}

}  // namespace backreel
