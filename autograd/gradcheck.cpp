#include <backreel/autograd.h>
#include <backreel/check.h>
#include <backreel/creation.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "copy.h"
#include "layout.h"
#include "tensor_impl.h"
#include "trial.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("gradcheck");
constexpr double kRelativeStep = 1e-6;
constexpr double kShorter = 16;
constexpr double kRtol = 1e-4;

// At a row-major position.
Tensor element_of(const Tensor& values, int64_t position) {
  int64_t offset = 0;
  for (int axis = values.dim() - 1; axis >= 0; --axis) {
    offset += position % values.size(axis) * values.strides()[axis];
    position /= values.size(axis);
  }
  return view_of(values, {}, {}, offset);
}

// A copy with NaN in its gaps, which a kernel that ignores strides will read.
Tensor f64_copy_with(const Shape& strides, const Tensor& values) {
  const Tensor room = filled({elements_spanned(values.shape(), strides)}, f64, values.device(), std::nan(""));
  Tensor copy = view_of(room, values.shape(), strides);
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

// Slopes of the scalar sum(output * grad_output), whose gradient is what backward computed.
class Differences {
 public:
  Differences(const Trial& trial, const Tensors& inputs, const Trial::Outcome& outcome)
      : trial_(trial),
        inputs_(inputs),
        output_(outcome.output.to_vector<double>()),
        weights_(outcome.grad_output.to_vector<double>()) {}

  // What each element of `grad` should have been.
  Tensor expected_slopes(size_t input, const Tensor& grad) const {
    const NoGrad no_grad;
    const Tensor& values = inputs_[input];
    std::vector<double> slopes = grad.to_vector<double>();
    for (size_t i = 0; i < slopes.size(); ++i) {
      slopes[i] = expected_slope(element_of(values, static_cast<int64_t>(i)), slopes[i]);
    }
    return tensor(slopes, values.shape());
  }

  // How far rounding in the outputs can move a slope.
  double noise() const { return noise_; }

 private:
  double estimate_noise() const {
    const double squares = sum_of_finite_squares(output_);
    return 1e-8 + (16 * std::numeric_limits<double>::epsilon() * std::sqrt(squares) / kRelativeStep);
  }

  // The central difference. Where backward disagrees there may be a kink, at which any slope between the left
  // and the right one is a gradient. A shorter step keeps mere curvature from passing for one.
  double expected_slope(const Tensor& element, double claimed) const {
    const auto centre = element.item<double>();
    const double step = kRelativeStep * std::max(1.0, std::abs(centre));
    const double central = (slope(element, centre, -step) + slope(element, centre, step)) / 2;
    if (!std::isfinite(central + claimed)) return std::numeric_limits<double>::quiet_NaN();
    if (std::abs(claimed - central) <= noise_ + (kRtol * std::abs(central))) return central;
    const double left = slope(element, centre, -step / kShorter);
    const double right = slope(element, centre, step / kShorter);
    return std::clamp(claimed, std::min(left, right), std::max(left, right));
  }

  double slope(const Tensor& element, double centre, double step) const {
    const double moved = centre + step;
    fill(element, moved);
    const std::vector<double> output = trial_.forward(inputs_).to_vector<double>();
    fill(element, centre);
    check.that(output.size() == output_.size(), "the function's result must keep its size, but went from ",
               output_.size(), " to ", output.size(), " elements");
    double rise = 0;
    for (size_t i = 0; i < output.size(); ++i) {
      if (output[i] != output_[i]) rise += weights_[i] * (output[i] - output_[i]);
    }
    return rise / (moved - centre);
  }

  const Trial& trial_;
  const Tensors& inputs_;
  std::vector<double> output_, weights_;
  double noise_ = estimate_noise();
};

Tensors grads_from_strided(const Trial& trial, const Tensors& inputs, const Tensor& grad_output) try {
  return trial.forward_and_backward(inputs, f64_copy_with_gaps(grad_output)).grads;
} catch (const Error& error) {
  check.fail("backward failed on a strided gradient, as sum sends (take contiguous() of it): ", error.what());
}

}  // namespace

CheckReport gradcheck(const Function& function, const Tensors& inputs) {
  const Trial trial(check, function, inputs);
  check.that(!trial.checked().empty(), "at least one input must be a float tensor, but none is");
  Tensors wide;
  bool widened = false;
  for (const Tensor& input : inputs) {
    wide.push_back(in_f64(input));
    widened = widened || (input.defined() && input.dtype() != wide.back().dtype());
  }

  Trial::Outcome outcome;
  try {
    outcome = trial.forward_and_backward(wide);
  } catch (const Error& error) {
    if (!widened) throw;
    trial.fail_with_converted_inputs("in f64", error);
  }
  check.that(outcome.output.dtype() == f64, "for f64 inputs the function must return f64, but returned ",
             about(outcome.output));

  const Differences differences(trial, wide, outcome);
  const Tensors from_strided = grads_from_strided(trial, wide, outcome.grad_output);
  const Tolerance tolerance{.rtol = kRtol, .atol = differences.noise()};
  CheckReport report;
  for (size_t i = 0; i < outcome.grads.size(); ++i) {
    const size_t input = trial.checked()[i];
    const Tensor expected = differences.expected_slopes(input, outcome.grads[i]);
    CheckReport both;
    both.add(gradient_name(input), outcome.grads[i], expected, tolerance);
    const bool is_right_if_dense = both.passed();
    both.add(gradient_name(input) + ", from a strided gradient", from_strided[i], expected, tolerance);
    report.add(both.rows()[is_right_if_dense && !both.passed() ? 1 : 0]);
  }
  return report;
}

}  // namespace backreel
