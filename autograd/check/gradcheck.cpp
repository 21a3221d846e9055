#include <backreel/check.h>

#include <cmath>

#include "autograd/check/comparison.h"
#include "autograd/check/finite_differences.h"
#include "autograd/check/gradcheck_runner.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("gradcheck");

// A copy with NaN in its gaps, which a kernel that ignores strides will read.
Tensor f64_copy_with(const Shape& strides, const Tensor& values) {
  const Tensor base = filled({elements_spanned(values.shape(), strides)}, f64, values.device(), std::nan(""));
  Tensor copy = view_of(base, values.shape(), strides);
  copy_into(copy, values);
  return copy;
}

// The same, with a gap after each element.
Tensor f64_copy_with_gaps(const Tensor& values) {
  Shape strides;
  for (const int64_t stride : dense_strides(values.shape())) strides.push_back(2 * stride);
  return f64_copy_with(strides, values);
}

// Floats keep their strides, unless that would let a step in one element move another.
Tensor in_f64(const Tensor& input) {
  if (!input.defined()) return {};
  if (!is_floating_point(input.dtype())) return copy_of(input);
  return repeats_elements(input) ? f64_copy_with_gaps(input) : f64_copy_with(input.strides(), input);
}

Tensors grads_from_strided(const GradcheckRunner& runner, const Tensors& inputs,
                           const Tensor& grad_output) try {
  return runner.forward_and_backward(inputs, f64_copy_with_gaps(grad_output)).grads;
} catch (const Error& error) {
  check.fail("backward failed on a strided gradient, as sum sends (take contiguous() of it): ", error.what());
}

}  // namespace

CheckReport gradcheck(const Function& function, const Tensors& inputs) {
  const GradcheckRunner runner(check, function, inputs);
  check.that(!runner.checked().empty(), "at least one input must be a float tensor, but none is");
  Tensors wide;
  bool widened = false;
  for (const Tensor& input : inputs) {
    wide.push_back(in_f64(input));
    widened = widened || (input.defined() && input.dtype() != wide.back().dtype());
  }

  GradcheckRunner::Outcome outcome;
  try {
    outcome = runner.forward_and_backward(wide);
  } catch (const Error& error) {
    if (!widened) throw;
    runner.fail_with_converted_inputs("in f64", error);
  }
  check.that(outcome.output.dtype() == f64, "for f64 inputs the function must return f64, but returned ",
             about(outcome.output));

  const FiniteDifferences differences(check, runner, wide, outcome);
  const Tensors from_strided = grads_from_strided(runner, wide, outcome.grad_output);
  CheckReport report;
  for (size_t i = 0; i < outcome.grads.size(); ++i) {
    const size_t input = runner.checked()[i];
    const FiniteDifferences::Slopes expected = differences.slopes(i);
    const Allowance allowance{
        .rtol = FiniteDifferences::kRtol,
        .atol = [&](int64_t position, double /*expected*/) { return expected.errors[position]; }};
    const auto judge = [&](std::string name, const Tensor& grad) {
      return row_of(std::move(name), grad, expected.values,
                    find_mismatches_beyond(check, grad, expected.values, allowance));
    };
    const CheckReport::Row from_dense = judge(gradient_name(input), outcome.grads[i]);
    const CheckReport::Row strided =
        judge(gradient_name(input) + ", from a strided gradient", from_strided[i]);
    report.add(from_dense.mismatches == 0 && strided.mismatches > 0 ? strided : from_dense);
  }
  return report;
}

}  // namespace backreel
