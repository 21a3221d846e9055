#pragma once

#include <backreel/tensor.h>

#include <string>
#include <vector>

namespace backreel::detail {

// How large the finite values of a tensor are, for tolerances that follow them.
class Magnitudes {
 public:
  explicit Magnitudes(const Tensor& values, double quantile = 0.5);

  // The quantile of the sizes other than zero, with masks and outliers left out. It is 0 if all are zero.
  double typical() const { return typical_; }
  void raise_typical_to(double minimum);
  double largest() const { return largest_; }

  // A sum's error follows the size of its terms, not of its result. So an element is allowed a fraction of
  // the typical size and of its own, plus the rounding of an f32 accumulator at the largest values near it.
  double allowance(double fraction, double expected) const;
  // The same in words.
  std::string formula(double fraction) const;

 private:
  double typical_ = 0, largest_ = 0;
  // By binary exponent: the largest size that is not beyond a wide gap.
  std::vector<double> largest_near_;
};

}  // namespace backreel::detail
