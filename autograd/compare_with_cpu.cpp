#include <backreel/check.h>

#include <algorithm>
#include <cmath>

#include "comparison.h"
#include "copy.h"
#include "tensor_impl.h"
#include "trial.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("compare_with_cpu");

Tensor on_cpu_in_f64(const Tensor& input) {
  if (!input.defined()) return {};
  return copy_of(input, is_floating_point(input.dtype()) ? f64 : input.dtype(), Device::cpu());
}

// The root mean square of the finite elements.
double typical_size(const Tensor& values) {
  const double squares = sum_of_finite_squares(values.to_vector<double>());
  return std::sqrt(squares / static_cast<double>(std::max<int64_t>(values.numel(), 1)));
}

// A sum's error follows the size of its terms, not of its result, so small elements get an allowance from
// the typical one. In a stack of matrices each has its own, or a small group's fault would hide beside the
// large groups.
CheckReport::Row judge(std::string name, const Tensor& actual, const Tensor& expected, double precision) {
  constexpr int64_t kEnoughToBeTypical = 16;
  constexpr double kLeastShareOfWhole = 1.0 / 32;
  check_comparable(check, actual, expected);
  const double typical = typical_size(expected);
  // Where even that is rounding noise, the true answer is zero and sets no scale.
  const double overall = typical > 0 && typical < 1e-14 ? 1 : typical;
  const auto mismatches_within = [&](const Tensor& values, const Tensor& wanted, double scale) {
    return find_mismatches(check, values, wanted, {.rtol = precision, .atol = precision * scale});
  };
  const Mismatches whole = mismatches_within(actual, expected, overall);
  CheckReport::Row row{std::move(name), actual.shape(), whole.count, whole.max_abs_error,
                       error_ratio(actual, expected)};
  if (actual.dim() < 3 || actual.numel() < kEnoughToBeTypical * actual.size(0)) return row;

  row.mismatches = 0;
  for (int64_t i = 0; i < actual.size(0); ++i) {
    const Tensor wanted = narrow(expected, 0, i, 1);
    const double scale = std::max(typical_size(wanted), overall * kLeastShareOfWhole);
    row.mismatches += mismatches_within(narrow(actual, 0, i, 1), wanted, scale).count;
  }
  return row;
}

}  // namespace

CheckReport compare_with_cpu(const Function& function, const Tensors& inputs) {
  const Trial trial(check, function, inputs);
  const Trial::Outcome actual = trial.forward_and_backward(inputs);

  double precision = precision_of(actual.output.dtype());
  Tensors wide;
  for (const Tensor& input : inputs) {
    if (input.defined()) precision = std::max(precision, precision_of(input.dtype()));
    wide.push_back(on_cpu_in_f64(input));
  }

  Trial::Outcome expected;
  try {
    expected = trial.forward_and_backward(wide, actual.grad_output);
  } catch (const Error& error) {
    trial.fail_with_converted_inputs("on the CPU in f64", error);
  }

  CheckReport report;
  report.add(judge("output", actual.output, expected.output, precision));
  for (size_t i = 0; i < actual.grads.size(); ++i) {
    report.add(judge(gradient_name(trial.checked()[i]), actual.grads[i], expected.grads[i], precision));
  }
  return report;
}

}  // namespace backreel
