#pragma once

#include <backreel/check.h>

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

// These two read the tensors in pieces, so their scratch memory is bounded.
Mismatches find_mismatches(const Checks& check, const Tensor& actual, const Tensor& expected,
                           const Tolerance& tolerance);

struct RootMeanSquares {
  double difference = 0;
  double expected = 0;
};
RootMeanSquares root_mean_squares(const Tensor& actual, const Tensor& expected);

}  // namespace backreel::detail
