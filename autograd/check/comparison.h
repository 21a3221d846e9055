#pragma once

#include <backreel/check.h>

#include <functional>
#include <string>

#include "core/tensor/checks.h"

namespace backreel::detail {

// Throws unless the two can be compared element by element.
void check_comparable(const Checks& check, const Tensor& actual, const Tensor& expected);

struct Mismatches {
  int64_t count = 0;
  // Over all elements, those that passed too. NaN if any difference is.
  double max_abs_error = 0;
  // Empty if there are none.
  std::string description;
  // Their lowest and highest row-major position.
  int64_t first = 0, last = 0;
};

// A few roundings: enough for a short chain of ops, but well below a 5% fault. 0 for a storage-only dtype.
double precision_of(DType dtype);

// The rest read the tensors in chunks, so their scratch memory is bounded.

// By the rule of assert_close.
Mismatches find_mismatches(const Checks& check, const Tensor& actual, const Tensor& expected,
                           const Tolerance& tolerance);

// A tolerance that a check works out from the data.
struct Allowance {
  double rtol = 0;
  // For an element at a row-major position.
  std::function<double(int64_t position, double expected)> atol;
  // How a failure describes `atol`.
  std::string formula = {};
  bool equal_nan = false;
};

// Beyond the allowance, a subnormal may be one ulp off. But if every expected value underflows, zeros would
// pass, so then that ulp is not allowed, and `expected` is not rounded.
Mismatches find_mismatches_beyond(const Checks& check, const Tensor& actual, const Tensor& expected,
                                  const Allowance& allowance);

double relative_rms_error(const Tensor& actual, const Tensor& expected, bool equal_nan = false);

CheckReport::Row row_of(std::string name, const Tensor& actual, const Tensor& expected,
                        const Mismatches& mismatches, bool equal_nan = false);
bool is_empty(const CheckReport::Row& row);
// The last column of a report.
const char* result_of(const CheckReport::Row& row);

}  // namespace backreel::detail
