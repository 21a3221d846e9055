#include <backreel/check.h>

#include <algorithm>
#include <iomanip>
#include <ostream>

#include "autograd/check/comparison.h"
#include "core/util/table.h"

namespace backreel {

using namespace detail;

bool detail::is_empty(const CheckReport::Row& row) { return std::ranges::count(row.shape, 0) > 0; }

const char* detail::result_of(const CheckReport::Row& row) {
  constexpr double kFarOff = 0.25;
  if (row.mismatches > 0) return "FAILED";
  if (is_empty(row)) return "empty";
  return row.error_ratio > kFarOff ? "allowed, but far off" : "ok";
}

void assert_close(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance) {
  constexpr Checks check("assert_close");
  const Mismatches mismatches = find_mismatches(check, actual, expected, tolerance);
  check.that(mismatches.count == 0, mismatches.description);
}

void assert_equal(const Tensor& actual, const Tensor& expected, bool equal_nan) {
  constexpr Checks check("assert_equal");
  check_comparable(check, actual, expected);
  check.that(actual.dtype() == expected.dtype(), "dtypes must be equal, but actual is ", about(actual),
             " and expected is ", about(expected));
  const Mismatches mismatches =
      find_mismatches(check, actual, expected, {.rtol = 0, .atol = 0, .equal_nan = equal_nan});
  check.that(mismatches.count == 0, mismatches.description);
}

double error_ratio(const Tensor& actual, const Tensor& expected) {
  check_comparable(Checks("error_ratio"), actual, expected);
  return relative_rms_error(actual, expected);
}

void CheckReport::add(std::string name, const Tensor& actual, const Tensor& expected,
                      const Tolerance& tolerance) {
  const Mismatches mismatches = find_mismatches(Checks("CheckReport::add"), actual, expected, tolerance);
  rows_.push_back(row_of(std::move(name), actual, expected, mismatches, tolerance.equal_nan));
}

bool CheckReport::passed() const {
  return !std::ranges::all_of(rows_, is_empty) &&
         std::ranges::all_of(rows_, [](const Row& row) { return row.mismatches == 0; });
}

std::ostream& operator<<(std::ostream& out, const CheckReport& report) {
  const auto figure = [](double value) { return message(std::scientific, std::setprecision(2), value); };
  std::vector<TableRow> rows{{"tensor", "shape", "max abs error", "error ratio", "mismatches", "result"}};
  for (const CheckReport::Row& row : report.rows()) {
    rows.push_back({row.name, message(row.shape), figure(row.max_abs_error), figure(row.error_ratio),
                    message(row.mismatches), result_of(row)});
  }
  return out << format_table(rows);
}

}  // namespace backreel
