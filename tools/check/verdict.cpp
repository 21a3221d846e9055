#include "verdict.h"

#include <algorithm>
#include <ostream>

#include "comparison.h"

namespace checker {
namespace {

using br::detail::precision_of;

constexpr br::Tolerance kExact{.rtol = 0, .atol = 0, .equal_nan = true};

// As after a cast for npy, which has no bf16.
bool looks_widened_from_bf16(const Tensor& values) {
  return br::element_size(values.dtype()) > 2 && br::is_floating_point(values.dtype()) &&
         br::detail::find_mismatches(kChecks, values, values.to(br::bf16), kExact).count == 0;
}

}  // namespace

void Tally::add(Choice choice, const std::string& why) {
  if (choice == Choice::wrong && count(choice) == 0) first_wrong = why;
  ++rows[static_cast<size_t>(choice)];
}

Verdict::Verdict(const Flags& flags, const br::Tensors& inputs) : flags_(flags) {
  for (const Tensor& input : inputs)
    inputs_precision_ = std::max(inputs_precision_, precision_of(input.dtype()));
}

bool Verdict::fits(const std::string& name, const Tensor& actual, const Tensor& expected) {
  if (!actual.defined()) return false;
  const bool needs_floats = br::is_floating_point(expected.dtype());
  if (actual.shape() == expected.shape() && br::is_floating_point(actual.dtype()) == needs_floats)
    return true;
  add_failure(name, message("it is ", actual.dtype(), actual.shape(), ", but should be ",
                            needs_floats ? "floats" : "integers", " of shape ", expected.shape()));
  return false;
}

void Verdict::add_values(const std::string& name, const Tensor& actual, const Tensor& expected,
                         const std::vector<double>& scale) {
  if (!fits(name, actual, expected)) return;
  if (flags_.rtol || flags_.atol) {
    add(name, actual, expected,
        {.rtol = flags_.rtol.value_or(0), .atol = flags_.atol.value_or(0), .equal_nan = true}, {});
    return;
  }
  const double precision =
      flags_.precision
          ? precision_of(*flags_.precision)
          : std::max({inputs_precision_, precision_of(actual.dtype()), precision_of(expected.dtype())});
  // Below this, f16 loses digits.
  const double least_scale = actual.dtype() == br::f16 ? 0x1p-14 : 0;
  std::vector<double> scales = scale;
  for (double& each : scales) each = each > 0 ? std::max(each, least_scale) : 0;
  const bool passed =
      add(name, actual, expected, {.rtol = precision, .atol = precision, .equal_nan = true}, scales);
  if (!passed && precision < precision_of(br::bf16) && looks_widened_from_bf16(actual)) {
    remark(name, "bf16 holds all its values. If it was computed in that, pass --precision bf16");
  }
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
