#pragma once

#include <vector>

#include "autograd/check/gradcheck_runner.h"

namespace backreel::detail {

// Numerical gradients of the scalar sum(output * grad_output), whose analytic gradient backward computed.
class FiniteDifferences {
 public:
  // What a gradient may differ by, beyond a slope's own error.
  static constexpr double kRtol = 1e-4;

  // The inputs are f64, and are written to while slopes are taken.
  FiniteDifferences(const Checks& check, const GradcheckRunner& runner, const Tensors& inputs,
                    const GradcheckRunner::Outcome& outcome);

  struct Slopes {
    Tensor values;
    std::vector<double> errors;  // How far rounding and curvature may have moved each.
  };
  // The numerical gradient of one of the checked inputs.
  Slopes slopes(size_t checked) const;

  // The one-sided slopes over one step.
  struct Secants {
    double step = 0, left = 0, right = 0;
    // The rounding error of the outputs that changed.
    double noise = 0;

    double central() const { return (left + right) / 2; }
  };
  struct Estimate {
    double slope = 0, error = 0;
  };

 private:
  Estimate estimate(const Tensor& element, double typical, double analytic) const;
  Secants secants(const Tensor& element, double centre, double step) const;
  // Empty if the function throws on a long step.
  std::vector<double> output_at(const Tensor& element, double centre, double moved) const;

  Checks check_;
  const GradcheckRunner& runner_;
  const Tensors& inputs_;
  std::vector<double> output_, weights_;
  Tensors grads_;
  std::vector<Tensors> rescaled_grads_;
  double largest_output_ = 0, ordinary_output_ = 0;  // The second is without masks.
};

}  // namespace backreel::detail
