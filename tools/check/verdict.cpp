#include "tools/check/verdict.h"

#include <backreel/elementwise.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <ostream>

#include "autograd/check/magnitudes.h"
#include "tools/check/bias.h"
#include "tools/check/json.h"
#include "tools/check/source.h"

namespace checker {
namespace {

using br::detail::find_mismatches;
using br::detail::find_mismatches_beyond;
using br::detail::Mismatches;
using br::detail::precision_of;

constexpr br::Tolerance kExact{.rtol = 0, .atol = 0, .equal_nan = true};

// The relative tolerance: an ulp or two for a narrow float. An f32 or f64 result was also accumulated in its
// dtype, so it gets more.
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
         find_mismatches(kChecks, values, values.to(narrow), kExact).count == 0;
}

}  // namespace

void Tally::add(Choice choice, const std::string& why) {
  if (choice == Choice::wrong && count(choice) == 0) first_wrong = why;
  ++rows[static_cast<size_t>(choice)];
}

Verdict::Verdict(const Flags& flags, const Case& given) : flags_(flags) {
  remark_unread(given.unread());
  for (const Tensor& input : given.inputs()) {
    inputs_precision_ = std::max(inputs_precision_, precision_of(input.dtype()));
  }
}

bool Verdict::check_shape(const std::string& name, const Tensor& actual, const Tensor& expected) {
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

Mismatches Verdict::mismatches_of_computed(const Tensor& actual, const Tensor& expected,
                                           const Tensor& scale) const {
  if (const std::optional<br::Tolerance> given = given_tolerance()) {
    return find_mismatches(kChecks, actual, expected, *given);
  }
  const br::DType computed_in = flags_.precision.value_or(actual.dtype());
  const double rounding = std::max(rounding_of(computed_in), rounding_of(actual.dtype()));
  const double precision = std::max(precision_of(computed_in), flags_.precision ? 0 : inputs_precision_);
  // Near zero, an f16 ulp is 2^-24, and four are allowed. An empty sum must still be zero.
  const bool went_through_f16 = actual.dtype() == br::f16 || (computed_in == br::f16 && !flags_.is_tf32);
  const double min_atol =
      went_through_f16 && br::detail::Magnitudes(expected).largest() >= 0x1p-21 ? 0x1p-22 : 0;
  const std::vector<double> scales = scale.defined() ? scale.to_vector<double>() : std::vector<double>{};
  const auto atol = [&](std::int64_t position, double /*expected*/) {
    const double size = scales.empty() ? 0 : std::abs(scales[position]);
    return size != 0 && std::isfinite(size) ? std::max(min_atol, precision * size) : 0;
  };
  return find_mismatches_beyond(kChecks, actual, expected,
                                {rounding, atol, message(precision, " * scale"), true});
}

Tensor Verdict::allowance(const Tensor& expected, const Tensor& scale) const {
  const auto finite = [](const Tensor& size) {
    return br::where(size < std::numeric_limits<double>::infinity(), size, 0);
  };
  const Tensor size = finite(br::abs(expected));
  if (const std::optional<br::Tolerance> given = given_tolerance()) {
    return size * given->rtol.value_or(0) + given->atol.value_or(0);
  }
  if (flags_.precision) {
    return size * rounding_of(*flags_.precision) + finite(scale) * precision_of(*flags_.precision);
  }
  // Unless the inputs are f64, sums are kept in f32.
  const double min_precision =
      inputs_precision_ == precision_of(br::f64) ? inputs_precision_ : precision_of(br::f32);
  return size * min_precision + finite(scale) * std::max(min_precision, inputs_precision_);
}

void Verdict::add_computed(const std::string& name, const Tensor& actual, const Tensor& expected,
                           const Tensor& scale, const Place& place) {
  if (!check_shape(name, actual, expected)) return;
  Mismatches found = mismatches_of_computed(actual, expected, scale);
  if (place && found.count > 0) {
    found.description +=
        message("\n  the first is at ", place(found.first), "\n  the last is at ", place(found.last));
  }
  add_result(name, actual, expected, found);
}

void Verdict::add_sums(const std::string& name, const Tensor& actual, const Tensor& expected,
                       const Tensor& scale) {
  if (!check_shape(name, actual, expected)) return;
  Mismatches found = mismatches_of_computed(actual, expected, scale);
  // TF32 truncates its inputs, which is a bias of its own.
  if (found.count == 0 && !given_tolerance() && !flags_.is_tf32) {
    const br::DType computed_in = flags_.precision.value_or(actual.dtype());
    const bool was_widened = br::element_size(computed_in) < br::element_size(actual.dtype()) &&
                             looks_widened_from(computed_in, actual);
    if (const auto bias = find_bias(actual, expected, scale, was_widened ? computed_in : actual.dtype())) {
      found.count = bias->sums;
      found.description =
          message(bias->sums, " sums of terms of one sign are too ", bias->share < 0 ? "small" : "large",
                  " by ", std::setprecision(2), std::abs(bias->share),
                  " of their size on average, which rounding to nearest does not explain");
    }
  }
  add_result(name, actual, expected, found);
}

void Verdict::add_result(const std::string& name, const Tensor& actual, const Tensor& expected,
                         const Mismatches& found) {
  add(name, actual, expected, found);
  if (found.count == 0 || flags_.precision || given_tolerance()) return;
  for (const br::DType narrow : {br::bf16, br::f16}) {
    if (!looks_widened_from(narrow, actual)) continue;
    return remark(
        name,
        message(narrow, " holds all its values. If it was computed in that, pass --precision ", narrow));
  }
}

void Verdict::add_similar(const std::string& name, const Tensor& actual, const Tensor& expected) {
  if (!check_shape(name, actual, expected)) return;
  if (const std::optional<br::Tolerance> given = given_tolerance()) {
    return add(name, actual, expected, find_mismatches(kChecks, actual, expected, *given));
  }
  double precision = 0;
  for (const br::DType dtype : {actual.dtype(), expected.dtype()}) {
    precision = std::max({precision, precision_of(flags_.precision.value_or(dtype)), rounding_of(dtype)});
  }
  const br::detail::Magnitudes magnitudes(expected);
  const auto atol = [&](std::int64_t /*position*/, double value) {
    return magnitudes.allowance(precision, value);
  };
  add(name, actual, expected,
      find_mismatches_beyond(kChecks, actual, expected, {0, atol, magnitudes.formula(precision), true}));
}

void Verdict::add_exact(const std::string& name, const Tensor& actual, const Tensor& expected) {
  if (check_shape(name, actual, expected)) {
    add(name, actual, expected, find_mismatches(kChecks, actual, expected, kExact));
  }
}

void Verdict::add(const std::string& name, const Tensor& actual, const Tensor& expected,
                  const Mismatches& found) {
  rows_.push_back(br::detail::row_of(name, actual, expected, found, true));
  if (found.count > 0) remark(name, found.description);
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
  rows_.push_back({name, shape, mismatches});
}

void Verdict::add_failure(const std::string& name, const std::string& cause) {
  has_failure_ = true;
  remark(name, cause);
}

void Verdict::remark(const std::string& name, const std::string& text) { remarks_.push_back({name, text}); }

void Verdict::remark_unread(const std::vector<std::string>& files) {
  if (!files.empty()) remark("not read", quoted_list(files));
}

bool Verdict::print(std::ostream& out) const {
  kChecks.that(has_failure_ || !std::ranges::all_of(rows_, br::detail::is_empty),
               "there is nothing to judge: ", rows_.empty() ? "there is no tensor" : "every result is empty");
  br::CheckReport report;
  for (br::CheckReport::Row row : rows_) {
    row.name = br::printable(row.name);
    report.add(row);
  }
  const bool passed = !has_failure_ && report.passed();
  if (flags_.json) {
    print_json_verdict(out, passed, rows_, remarks_);
    return passed;
  }
  if (!rows_.empty()) out << report;
  for (const auto& [name, text] : remarks_) out << br::printable(name) << ": " << text << '\n';
  out << (passed ? "PASSED\n" : "FAILED\n");
  return passed;
}

}  // namespace checker
