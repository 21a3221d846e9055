#include "verdict.h"

#include <algorithm>
#include <cmath>
#include <ostream>

#include "comparison.h"

namespace checker {
namespace {

using br::detail::precision_of;

constexpr br::Tolerance kExact{.rtol = 0, .atol = 0, .equal_nan = true};

// What is allowed of a result's own size: for a narrow float, a step or two. An f32 or f64 result was also
// summed in its dtype.
double rounding_of(br::DType dtype) {
  switch (dtype) {
    case br::f8e5m2: return 0x1p-2;
    case br::f8e4m3fn: return 0x1p-3;
    case br::bf16: return 0x1p-7;
    case br::f16: return 0x1p-9;
    default: return precision_of(dtype);
  }
}

// As after a cast for npy, which has no bf16.
bool looks_widened_from(br::DType narrow, const Tensor& values) {
  return br::element_size(values.dtype()) > br::element_size(narrow) &&
         br::detail::find_mismatches(kChecks, values, values.to(narrow), kExact).count == 0;
}

}  // namespace

void Tally::add(Choice choice, const std::string& why) {
  if (choice == Choice::wrong && count(choice) == 0) first_wrong = why;
  ++rows[static_cast<size_t>(choice)];
}

Verdict::Verdict(const Flags& flags, const br::Tensors& inputs) : flags_(flags) {
  for (const Tensor& input : inputs) {
    inputs_precision_ = std::max(inputs_precision_, precision_of(input.dtype()));
  }
}

bool Verdict::fits(const std::string& name, const Tensor& actual, const Tensor& expected) {
  if (!actual.defined()) return false;
  const bool needs_floats = br::is_floating_point(expected.dtype());
  if (actual.shape() == expected.shape() && br::is_floating_point(actual.dtype()) == needs_floats) {
    return true;
  }
  add_failure(name, message("it is ", actual.dtype(), actual.shape(), ", but should be ",
                            needs_floats ? "floats" : "integers", " of shape ", expected.shape()));
  return false;
}

std::optional<br::Tolerance> Verdict::given_tolerance() const {
  if (!flags_.rtol && !flags_.atol) return std::nullopt;
  return br::Tolerance{.rtol = flags_.rtol.value_or(0), .atol = flags_.atol.value_or(0), .equal_nan = true};
}

void Verdict::add_computed(const std::string& name, const Tensor& actual, const Tensor& expected,
                           const Tensor& scale) {
  if (!fits(name, actual, expected)) return;
  if (const std::optional<br::Tolerance> given = given_tolerance()) {
    add(name, actual, expected, *given, {});
    return;
  }
  const br::DType computed_in = flags_.precision.value_or(actual.dtype());
  const double rounding = std::max(rounding_of(computed_in), rounding_of(actual.dtype()));
  const double precision = std::max(precision_of(computed_in), flags_.precision ? 0 : inputs_precision_);
  // Near zero, f16 has steps of 2^-24, and four are allowed. What has no terms must still be zero.
  const bool went_through_f16 = actual.dtype() == br::f16 || (computed_in == br::f16 && !flags_.is_tf32);
  const double least_scale = went_through_f16 ? 0x1p-22 / precision : 0;
  std::vector<double> scales = scale.defined() ? scale.to_vector<double>() : std::vector<double>{0};
  for (double& each : scales) each = each != 0 ? std::max(least_scale, std::abs(each)) : 0;
  if (add(name, actual, expected, {.rtol = rounding, .atol = precision, .equal_nan = true}, scales)) return;
  for (const br::DType narrow : {br::bf16, br::f16}) {
    if (flags_.precision || !looks_widened_from(narrow, actual)) continue;
    return remark(
        name,
        message(narrow, " holds all its values. If it was computed in that, pass --precision ", narrow));
  }
}

void Verdict::add_similar(const std::string& name, const Tensor& actual, const Tensor& expected,
                          double scale) {
  if (!fits(name, actual, expected)) return;
  double precision = 0;
  for (const br::DType dtype : {actual.dtype(), expected.dtype()}) {
    precision = std::max({precision, precision_of(flags_.precision.value_or(dtype)), rounding_of(dtype)});
  }
  add(name, actual, expected,
      given_tolerance().value_or(
          br::Tolerance{.rtol = precision, .atol = precision * scale, .equal_nan = true}),
      {});
}

void Verdict::add_exact(const std::string& name, const Tensor& actual, const Tensor& expected) {
  if (fits(name, actual, expected)) add(name, actual, expected, kExact, {});
}

bool Verdict::add(const std::string& name, const Tensor& actual, const Tensor& expected,
                  const br::Tolerance& tolerance, const std::vector<double>& scales) {
  const br::detail::Mismatches found =
      br::detail::find_mismatches(kChecks, actual, expected, tolerance, scales);
  report_.add({br::printable(name), actual.shape(), found.count, found.max_abs_error,
               br::error_ratio(actual, expected)});
  if (found.count > 0) remark(name, found.description);
  return found.count == 0;
}

void Verdict::add_choices(const std::string& name, const br::Shape& shape, const Tally& tally) {
  constexpr std::array<std::pair<Choice, const char*>, 3> kValid{{
      {Choice::other_order, " the same choice in another order"},
      {Choice::other_tie, " another choice among exact ties"},
      {Choice::near_tie, " a worse choice, within the tolerance given"},
  }};
  const auto rows = [&](Choice choice) {
    return message(tally.count(choice), tally.count(choice) == 1 ? " row has" : " rows have");
  };
  std::int64_t mismatches = tally.count(Choice::wrong);
  if (mismatches > 0) remark(name, rows(Choice::wrong) + " a wrong answer. First: " + tally.first_wrong);
  for (const auto& [choice, finding] : kValid) {
    if (tally.count(choice) == 0) continue;
    remark(name, rows(choice) + finding + (flags_.strict ? ", which --strict refuses" : ", which is valid"));
    if (flags_.strict) mismatches += tally.count(choice);
  }
  report_.add({br::printable(name), shape, mismatches});
}

void Verdict::add_failure(const std::string& name, const std::string& cause) {
  has_failure_ = true;
  remark(name, cause);
}

void Verdict::remark(const std::string& name, const std::string& text) {
  remarks_ += br::printable(name) + ": " + text + '\n';
}

bool Verdict::print(std::ostream& out) const {
  const bool has_rows = !report_.rows().empty();
  const bool passed = !has_failure_ && (!has_rows || report_.passed());
  if (has_rows) out << report_;
  out << remarks_ << (passed ? "PASSED\n" : "FAILED\n");
  return passed;
}

}  // namespace checker
