#pragma once

#include <backreel/check.h>

#include <span>
#include <string>

#include "checks.h"

namespace backreel::detail {

// Throws unless the two can be compared element by element.
void check_comparable(const Checks& check, const Tensor& actual, const Tensor& expected);

struct Mismatches {
  int64_t count = 0;
  // Over all elements, those that passed too. NaN if any difference is.
  double max_abs_error = 0;
  // Empty if there are none.
  std::string description;
};

// A few roundings' worth: room for a short chain of ops, but well below a 5% fault. It is 0 for a dtype that
// nothing is computed in.
double precision_of(DType dtype);

// The rest read the tensors in pieces, so their scratch memory is bounded.

// `scales` multiply atol: there is none, one for all, or one for each element in row-major order.
Mismatches find_mismatches(const Checks& check, const Tensor& actual, const Tensor& expected,
                           const Tolerance& tolerance, std::span<const double> scales = {});

struct RootMeanSquares {
  double difference = 0;
  double expected = 0;
};
RootMeanSquares root_mean_squares(const Tensor& actual, const Tensor& expected);

}  // namespace backreel::detail
