#include <backreel/check.h>

#include <algorithm>
#include <cmath>

#include "autograd/check/comparison.h"
#include "autograd/check/gradcheck_runner.h"
#include "autograd/check/magnitudes.h"
#include "autograd/check/simulated_rounding.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("compare_with_cpu");
constexpr int kSamples = 32;
constexpr int kF64Samples = 4;
// In standard deviations. Generous, since there are many elements, and each may lie where an ulp is largest.
constexpr double kBiasDeviations = 6;
constexpr double kDeviations = 9;

Tensor on_cpu_in_f64(const Tensor& input) {
  if (!input.defined()) return {};
  return copy_of(input, is_floating_point(input.dtype()) ? f64 : input.dtype(), Device::cpu());
}

// Each matrix of a stack is judged by its own size, or a small group's fault would hide beside large groups.
int64_t slice_count(const Tensor& values) {
  constexpr int64_t kMinSliceElements = 16;
  const bool is_stack = values.dim() >= 3 && values.numel() >= kMinSliceElements * values.size(0);
  return is_stack ? std::max<int64_t>(values.size(0), 1) : 1;
}

// The output or one gradient. The tolerance never depends on `actual`.
class Comparison {
 public:
  Comparison(std::string name, Tensor actual, Tensor expected, double precision)
      : name_(std::move(name)),
        actual_(std::move(actual)),
        expected_(std::move(expected)),
        precision_(precision) {
    constexpr double kQuantile = 2.0 / 3;  // Of normal values, that is their rms.
    constexpr double kMinFractionOfOverall = 1.0 / 32;
    check_comparable(check, actual_, expected_);
    values_ = expected_.to_vector<double>();
    bias_variances_.resize(slice_count(expected_));
    const double overall = Magnitudes(expected_, kQuantile).typical();
    for (int64_t slice = 0; slice < slices(); ++slice) {
      Magnitudes magnitudes(slices() == 1 ? expected_ : narrow(expected_, 0, slice, 1), kQuantile);
      magnitudes.raise_typical_to(overall * kMinFractionOfOverall);
      for (int64_t i = slice * slice_size(); i < (slice + 1) * slice_size(); ++i) {
        allowed_.push_back(magnitudes.allowance(precision, values_[i]));
      }
    }
    variances_.resize(values_.size());
  }

  // What the f64 function gave under one simulated rounding.
  void add_sample(const Tensor& sample) {
    if (sample.shape() != expected_.shape()) return;
    const std::vector<double> values = sample.to_vector<double>();
    for (size_t i = 0; i < values.size(); ++i) add_square(variances_[i], values[i] - values_[i]);
    for (int64_t i = 0; i < slices(); ++i) add_square(bias_variances_[i], bias_of(values, i));
  }

  // What it gave under f64's own rounding. If that changes most values, they are rounding noise on a true
  // zero, and narrower arithmetic has `magnification` times as much.
  void add_f64_sample(const Tensor& sample, double magnification) {
    if (sample.shape() != expected_.shape()) return;
    const std::vector<double> values = sample.to_vector<double>();
    int64_t changed = 0;
    int64_t kept = 0;
    double largest = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      const double deviation = std::abs(values[i] - values_[i]);
      if (!std::isfinite(deviation) || (values[i] == 0 && values_[i] == 0)) continue;
      ++(deviation > 1e-3 * std::abs(values_[i]) ? changed : kept);
      largest = std::max(largest, deviation);
    }
    if (changed > kept) noise_of_zero_ = std::max(noise_of_zero_, 16 * magnification * largest);
  }

  // Rounding may move single elements by more than a fault would, but not all in one direction. So the
  // sampled deviation is allowed only in a slice whose bias the samples explain too.
  CheckReport::Row judge() const {
    const std::vector<double> values = actual_.to_vector<double>();
    std::vector<bool> bias_is_explained;
    for (int64_t slice = 0; slice < slices(); ++slice) {
      const double limit = std::max(precision_, kBiasDeviations * std::sqrt(bias_variances_[slice]));
      bias_is_explained.push_back(std::abs(bias_of(values, slice)) <= limit);
    }
    const auto atol = [&](int64_t i, double /*expected*/) {
      return allowed_[i] + noise_of_zero_ +
             (bias_is_explained[i / slice_size()] ? kDeviations * std::sqrt(variances_[i]) : 0);
    };
    return row_of(name_, actual_, expected_,
                  find_mismatches_beyond(check, actual_, expected_, {.atol = atol}));
  }

 private:
  int64_t slices() const { return std::ssize(bias_variances_); }
  int64_t slice_size() const { return expected_.numel() / slices(); }

  static void add_square(double& variance, double deviation) {
    if (std::isfinite(deviation * deviation)) variance += deviation * deviation / kSamples;
  }

  // The relative bias of the values, from a weighted least-squares fit.
  double bias_of(const std::vector<double>& values, int64_t slice) const {
    double products = 0;
    double squares = 0;
    for (int64_t i = slice * slice_size(); i < (slice + 1) * slice_size(); ++i) {
      const double size = values_[i] / allowed_[i];
      const double error = (values[i] - values_[i]) / allowed_[i];
      if (!std::isfinite(size * error)) continue;
      products += size * error;
      squares += size * size;
    }
    return squares > 0 ? products / squares : 0;
  }

  std::string name_;
  Tensor actual_, expected_;
  double precision_, noise_of_zero_ = 0;
  std::vector<double> values_, allowed_, variances_;  // For each expected element.
  std::vector<double> bias_variances_;                // For each slice.
};

CheckReport report_of(const std::vector<Comparison>& comparisons) {
  CheckReport report;
  for (const Comparison& comparison : comparisons) report.add(comparison.judge());
  return report;
}

// The output and then the gradients, or nothing if the function throws on the rounded values.
Tensors rounded_results(const GradcheckRunner& runner, Tensors inputs, const Tensor& grad_output, DType dtype,
                        int sample) try {
  SimulatedRounding rounding(dtype, sample);
  for (Tensor& input : inputs) input = rounding.perturbed(input);
  GradcheckRunner::Outcome outcome = runner.forward_and_backward(inputs, rounding.perturbed(grad_output));
  outcome.grads.insert(outcome.grads.begin(), outcome.output);
  return outcome.grads;
} catch (const Error&) {
  return {};
}

}  // namespace

CheckReport compare_with_cpu(const Function& function, const Tensors& inputs) {
  const GradcheckRunner runner(check, function, inputs);
  const GradcheckRunner::Outcome actual = runner.forward_and_backward(inputs);

  DType narrowest = actual.output.dtype();
  Tensors wide;
  for (const Tensor& input : inputs) {
    if (input.defined() && precision_of(input.dtype()) > precision_of(narrowest)) narrowest = input.dtype();
    wide.push_back(on_cpu_in_f64(input));
  }

  GradcheckRunner::Outcome expected;
  try {
    expected = runner.forward_and_backward(wide, actual.grad_output);
  } catch (const Error& error) {
    runner.fail_with_converted_inputs("on the CPU in f64", error);
  }

  const double precision = precision_of(narrowest);
  std::vector<Comparison> comparisons{{"output", actual.output, expected.output, precision}};
  for (size_t i = 0; i < actual.grads.size(); ++i) {
    comparisons.emplace_back(gradient_name(runner.checked()[i]), actual.grads[i], expected.grads[i],
                             precision);
  }
  CheckReport report = report_of(comparisons);
  if (report.passed() || !is_arithmetic_float(narrowest)) return report;

  // The function may magnify rounding, so measure how much.
  for (int sample = 0; sample < kSamples; ++sample) {
    const Tensors results = rounded_results(runner, wide, actual.grad_output, narrowest, sample);
    for (size_t i = 0; i < results.size(); ++i) comparisons[i].add_sample(results[i]);
  }
  const double magnification = narrowest == f64 ? 1 : 0x1p29;
  for (int sample = 0; sample < kF64Samples; ++sample) {
    const Tensors results = rounded_results(runner, wide, actual.grad_output, f64, sample);
    for (size_t i = 0; i < results.size(); ++i) comparisons[i].add_f64_sample(results[i], magnification);
  }
  return report_of(comparisons);
}

}  // namespace backreel
