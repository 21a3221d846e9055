#include "autograd/check/finite_differences.h"

#include <backreel/autograd.h>
#include <backreel/creation.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <optional>
#include <span>

#include "autograd/check/magnitudes.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"

namespace backreel::detail {
namespace {

using Secants = FiniteDifferences::Secants;
using Estimate = FiniteDifferences::Estimate;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
// An output's rounding error, relative to its size.
constexpr double kRounding = 16 * std::numeric_limits<double>::epsilon();
// Relative to an element's size.
constexpr double kUsualStep = 1e-6;
constexpr double kShortestStep = 0x1p-46;
constexpr double kLongestStep = 0x1p-6;
// Irrational, so that rounded output differences do not keep one ratio by accident.
constexpr double kStepRatio = std::numbers::e * std::numbers::e;
constexpr std::array kRescalings{std::numbers::inv_sqrt3, std::numbers::sqrt2};

// At a row-major position.
Tensor element_of(const Tensor& values, int64_t position) {
  int64_t offset = 0;
  for (int axis = values.dim() - 1; axis >= 0; --axis) {
    offset += position % values.size(axis) * values.strides()[axis];
    position /= values.size(axis);
  }
  return view_of(values, {}, {}, offset);
}

// Never for zero, which is also what a step that was lost in rounding gives.
bool agrees(double value, double slope, double rtol) {
  return slope != 0 && std::isfinite(slope) && std::abs(value - slope) <= rtol * std::abs(slope);
}

bool has_converged(std::span<const Secants> steps) {
  return steps.size() >= 3 && std::ranges::all_of(steps.last(3), [&](const Secants& each) {
           return agrees(each.central(), steps.back().central(), FiniteDifferences::kRtol / 10);
         });
}

// With curvature the left and right slopes converge as the step shrinks. At a kink they do not.
bool is_kink(const Secants& shorter, const Secants& longer, double noise) {
  return std::abs(shorter.right - shorter.left) >
         (std::abs(longer.right - longer.left) / 2) + (noise / shorter.step);
}

double change_between(const Secants& a, const Secants& b) {
  return std::max(std::abs(a.left - b.left), std::abs(a.right - b.right));
}

// Terms may have cancelled inside the function. Their rounding shows over the shortest step, and as an output
// difference that vanishes over a longer one.
double hidden_noise_in(std::span<const Secants> steps) {
  double noise = 0;
  for (const auto side : {&Secants::left, &Secants::right}) {
    double largest_rise = 0;
    for (const Secants& each : steps) {
      if (each.*side == 0) noise = std::max(noise, largest_rise);
      largest_rise = std::max(largest_rise, std::abs(each.*side) * each.step);
    }
  }
  return 4 * std::max(noise, change_between(steps[0], steps[1]) * steps[0].step);
}

// From the step with the smallest error. At a kink, any slope between the one-sided ones is a gradient.
Estimate best_estimate(std::span<const Secants> steps, double min_noise, double analytic) {
  const double noise =
      std::max({min_noise, hidden_noise_in(steps), std::ranges::max(steps, {}, &Secants::noise).noise});
  Estimate best{kNan, std::numeric_limits<double>::infinity()};
  for (size_t i = 0; i + 1 < steps.size(); ++i) {
    const Secants& own = steps[i];
    const Secants& next = steps[i + 1];
    if (!std::isfinite(own.central() + next.central())) continue;
    Estimate estimate{own.central(), std::abs(own.central() - next.central())};
    if (is_kink(own, next, noise)) {
      estimate = {std::clamp(analytic, std::min(own.left, own.right), std::max(own.left, own.right)),
                  change_between(own, next)};
    }
    estimate.error = (2 * estimate.error) + (noise / own.step) + (kRounding * std::abs(own.right - own.left));
    if (estimate.error < best.error) best = estimate;
  }
  return best;
}

}  // namespace

FiniteDifferences::FiniteDifferences(const Checks& check, const GradcheckRunner& runner,
                                     const Tensors& inputs, const GradcheckRunner::Outcome& outcome)
    : check_(check),
      runner_(runner),
      inputs_(inputs),
      output_(outcome.output.to_vector<double>()),
      weights_(outcome.grad_output.to_vector<double>()),
      grads_(outcome.grads) {
  const Magnitudes magnitudes(outcome.output);
  largest_output_ = magnitudes.largest();
  // Values up to 1 are never masks, although a probability of 1 looks like one beside far smaller ones.
  ordinary_output_ = std::min(largest_output_, std::max(4 * magnitudes.typical(), 1.0));

  for (const double factor : kRescalings) {
    std::vector<double> scaled = weights_;
    for (double& weight : scaled) weight *= factor;
    rescaled_grads_.push_back(
        runner.forward_and_backward(inputs, tensor(scaled, outcome.output.shape())).grads);
  }
}

FiniteDifferences::Slopes FiniteDifferences::slopes(size_t checked) const {
  const NoGrad no_grad;
  const Tensor& values = inputs_[runner_.checked()[checked]];
  const double typical = Magnitudes(values).typical();
  const double size = typical > 0 ? typical : 1;
  const std::vector<double> analytic_grads = grads_[checked].to_vector<double>();

  // Backward is linear in grad_output, so rescaling that measures its rounding, which is all that a true zero
  // consists of. The limit keeps a nonlinear rule from widening its own tolerance.
  const double limit = 0x1p-40 * std::max(1.0, ordinary_output_ / size);
  double rounding = 0;
  for (size_t run = 0; run < kRescalings.size(); ++run) {
    for (size_t i = 0; const double rescaled : rescaled_grads_[run][checked].to_vector<double>()) {
      const double difference = std::abs((rescaled / kRescalings[run]) - analytic_grads[i++]);
      if (difference <= limit) rounding = std::max(rounding, 32 * difference);
    }
  }

  std::vector<double> slopes;
  std::vector<double> errors;
  for (const double analytic : analytic_grads) {
    const auto [slope, error] = estimate(element_of(values, std::ssize(slopes)), size, analytic);
    slopes.push_back(slope);
    errors.push_back(error + rounding);
  }
  return {tensor(slopes, values.shape()), std::move(errors)};
}

// One step size decides most elements. But none suits every function, so the rest try ever longer ones.
Estimate FiniteDifferences::estimate(const Tensor& element, double typical, double analytic) const {
  const auto centre = element.item<double>();
  // No step moves an infinity, such as a mask.
  if (!std::isfinite(centre)) return {std::isnan(centre) ? kNan : 0, 0};
  const double size = std::max(centre == 0 ? typical : std::abs(centre), 1e-280);
  // Long enough to show in the largest output.
  const double longest = kLongestStep * std::max({1.0, size, 0x1p-20 * largest_output_});
  // An unchanged output may have lost a difference this large to rounding: with masks, and without.
  const double unseen_rise = kRounding * largest_output_;
  const double lost_rise = kRounding * ordinary_output_;
  // If the slopes do not converge, intermediates as large as the input may have lost one too.
  const double hidden_rise = kRounding * std::max({ordinary_output_, size, typical});
  const Estimate flat{0, std::max(unseen_rise, hidden_rise) / longest};
  const auto is_flat = [](const Secants& each) { return each.left == 0 && each.right == 0; };

  const Secants first = secants(element, centre, analytic == 0 ? longest : kUsualStep * size);
  if (analytic == 0 && is_flat(first)) return flat;
  if (agrees(analytic, first.central(), kRtol)) return {first.central(), 0};

  std::vector<Secants> steps;
  std::optional<Estimate> converged;
  const auto shortest =
      static_cast<int>((std::log(kShortestStep * size) - std::log(longest)) / std::log(kStepRatio));
  for (int power = shortest; power <= 0; ++power) {
    const double step = std::exp(std::log(longest) + (power * std::log(kStepRatio)));
    const double slope = steps.emplace_back(secants(element, centre, step)).central();
    if (agrees(analytic, slope, kRtol)) return {slope, 0};
    if (!has_converged(steps)) continue;
    const Secants& shorter = steps[steps.size() - 2];
    if (!is_kink(shorter, steps.back(), kRtol * std::abs(slope) * shorter.step)) {
      converged = {slope, lost_rise / step};
    }
    // Over a shorter step than this, the discrepancy may be lost in a mask's rounding.
    if (std::abs(analytic - slope) * step > 2 * unseen_rise) break;
  }
  if (converged) return *converged;
  return std::ranges::all_of(steps, is_flat) ? flat : best_estimate(steps, hidden_rise, analytic);
}

Secants FiniteDifferences::secants(const Tensor& element, double centre, double step) const {
  Secants result{.step = step};
  const auto slope_to = [&](double moved) {
    const std::vector<double> output = output_at(element, centre, moved);
    if (output.size() != output_.size()) return kNan;
    double rise = 0;
    double moved_size = 0;
    for (size_t i = 0; i < output.size(); ++i) {
      if (output[i] == output_[i]) continue;
      rise += weights_[i] * (output[i] - output_[i]);
      moved_size = std::hypot(moved_size, output_[i]);
    }
    if (std::isfinite(rise)) result.noise = std::max(result.noise, kRounding * moved_size);
    return rise / (moved - centre);
  };
  result.left = slope_to(centre - step);
  result.right = slope_to(centre + step);
  return result;
}

std::vector<double> FiniteDifferences::output_at(const Tensor& element, double centre, double moved) const {
  fill(element, moved);
  std::vector<double> output;
  try {
    output = runner_.forward(inputs_).to_vector<double>();
    check_.that(output.size() == output_.size(), "the function's result must keep its size, but went from ",
                output_.size(), " to ", output.size(), " elements");
  } catch (const Error&) {
    if (std::abs(moved - centre) <= 2 * kUsualStep * std::abs(centre)) throw;
    output.clear();
  }
  fill(element, centre);
  return output;
}

}  // namespace backreel::detail
