#include "autograd/check/comparison.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <span>

#include "autograd/check/magnitudes.h"
#include "core/runtime/capture.h"
#include "core/tensor/copy.h"
#include "core/tensor/pieces.h"

namespace backreel::detail {
namespace {

constexpr int64_t kChunkElements = int64_t{1} << 20;

// Calls visit(actual, expected, rounded) on every element, in order, as values of type T. `rounded` is
// `expected` after passing through `rounded_to`.
template <class T, class Visitor>
void for_each_element(const Tensor& actual, const Tensor& expected, DType rounded_to, const Visitor& visit) {
  for_each_piece({actual, expected}, kChunkElements, [&](const Tensors& chunks) {
    const auto on_host = [](const Tensor& chunk) { return dense(chunk, dtype_of<T>(), Device::cpu()); };
    const Tensor actual_values = on_host(chunks[0]);
    const Tensor expected_values = on_host(chunks[1]);
    const Tensor rounded_values =
        rounded_to == expected.dtype() ? expected_values : on_host(dense(expected_values, rounded_to));
    const T* next_expected = expected_values.data<T>();
    const T* next_rounded = rounded_values.data<T>();
    for (const T value : std::span(actual_values.data<T>(), actual_values.numel())) {
      visit(value, *next_expected++, *next_rounded++);
    }
  });
}

double default_rtol(DType dtype) {
  switch (dtype) {
    case f64: return 1e-7;
    case f32: return 1.3e-6;
    case bf16: return 0.016;
    default: return 1e-3;
  }
}

// The default atol, as a fraction of the expected values' size. A sum's error grows with the root of its
// length, and the upper limits keep a small fault detectable however long it is.
double default_fraction(DType dtype, int64_t reduce_dim) {
  const double root = std::sqrt(static_cast<double>(reduce_dim));
  switch (dtype) {
    case f64: return 1e-7;
    case f32: return std::clamp(1e-6 * root, 1e-4, 1e-3);
    case bf16: return std::clamp(1e-4 * root, 0x1p-8, 0.01);
    default: return std::clamp(1e-4 * root, 0x1p-11, 0.01);
  }
}

double subnormal_ulp(DType dtype) {
  switch (dtype) {
    case f8e4m3fn: return 0x1p-9;
    case f8e5m2: return 0x1p-16;
    case f16: return 0x1p-24;
    case bf16: return 0x1p-133;
    case f32: return 0x1p-149;
    default: return 0;
  }
}

Shape index_at(int64_t position, const Shape& shape) {
  Shape index = shape;
  for (size_t axis = shape.size(); axis-- > 0;) {
    index[axis] = position % shape[axis];
    position /= shape[axis];
  }
  return index;
}

// NaN counts as worse than any number.
bool is_worse(double error, double than) { return !std::isnan(than) && !(error <= than); }

// Exact for integers, whose distance may not fit their own type.
uint64_t distance(int64_t a, int64_t b) {
  return static_cast<uint64_t>(std::max(a, b)) - static_cast<uint64_t>(std::min(a, b));
}
double distance(double a, double b) { return std::abs(a - b); }

template <class T>
class MismatchFinder {
 public:
  explicit MismatchFinder(const Allowance& allowance, double subnormal_ulp = 0)
      : allowance_(allowance), subnormal_ulp_(subnormal_ulp) {}

  Mismatches scan(const Tensor& actual, const Tensor& expected, DType rounded_to) {
    for_each_element<T>(actual, expected, rounded_to, [&](T a, T e, T rounded) { compare(a, e, rounded); });
    if (found_.count > 0) found_.description = describe(actual);
    return found_;
  }

 private:
  struct Element {
    double error = -1;
    int64_t position = 0;
    T actual{}, expected{};
    double allowed = 0;
  };

  void compare(T actual, T unrounded, T rounded) {
    const int64_t position = compared_++;
    // An overflow would turn both into the same infinity or NaN.
    const bool overflows = std::isfinite(unrounded) && !std::isfinite(rounded);
    const T expected = overflows ? unrounded : rounded;
    if (actual == expected || (allowance_.equal_nan && std::isnan(actual) && std::isnan(expected))) return;
    const auto error = static_cast<double>(distance(actual, expected));
    if (is_worse(error, found_.max_abs_error)) found_.max_abs_error = error;
    const double size = std::abs(static_cast<double>(expected));
    const double allowed = allowance_.atol(position, static_cast<double>(expected)) +
                           (allowance_.rtol * size) + (unrounded == 0 ? 0 : subnormal_ulp_);
    if (std::isfinite(error) && error <= allowed) return;
    if (found_.count++ == 0) found_.first = position;
    found_.last = position;
    overflows_ += overflows ? 1 : 0;
    keep_worst(worst_absolute_, {error, position, actual, expected, allowed});
    keep_worst(worst_relative_, {error / size, position, actual, expected, allowed});
  }

  std::string describe(const Tensor& actual) const {
    const int digits = actual.dtype() == f64 ? 17 : 9;
    const auto where = [&](const Element& element) {
      return message(std::setprecision(digits), " at index ", index_at(element.position, actual.shape()),
                     " (actual ", element.actual, ", expected ", element.expected, std::setprecision(6),
                     ", allowed difference ", element.allowed, ")");
    };
    return message(
        found_.count, " of ", compared_, " elements of ", about(actual), " differ",
        "\n  worst absolute difference ", distance(worst_absolute_.actual, worst_absolute_.expected),
        where(worst_absolute_), "\n  worst relative difference ", worst_relative_.error,
        where(worst_relative_), "\n  allowed: ", allowance_.formula,
        allowance_.rtol == 0 ? "" : message(" + ", allowance_.rtol, " * |expected|"),
        overflows_ == 0
            ? ""
            : message("\n  in ", overflows_, " of them, what is expected overflows ", actual.dtype()));
  }

  static void keep_worst(Element& worst, const Element& candidate) {
    if (is_worse(candidate.error, worst.error)) worst = candidate;
  }

  const Allowance& allowance_;
  double subnormal_ulp_;
  int64_t compared_ = 0, overflows_ = 0;
  Mismatches found_;
  Element worst_absolute_, worst_relative_;
};

Allowance fixed_allowance(double atol, double rtol, bool equal_nan) {
  return {rtol, [atol](int64_t /*position*/, double /*expected*/) { return atol; }, message(atol), equal_nan};
}

// Returns whether they are floats.
bool check_same_kind(const Checks& check, const Tensor& actual, const Tensor& expected) {
  check_comparable(check, actual, expected);
  const bool floats = is_floating_point(actual.dtype());
  check.that(floats == is_floating_point(expected.dtype()),
             "both must be floats or both integers, but actual is ", about(actual), " and expected is ",
             about(expected));
  return floats;
}

Mismatches unequal_integers(const Tensor& actual, const Tensor& expected) {
  return MismatchFinder<int64_t>(fixed_allowance(0, 0, false)).scan(actual, expected, expected.dtype());
}

}  // namespace

void check_comparable(const Checks& check, const Tensor& actual, const Tensor& expected) {
  check.defined("actual", actual);
  check.defined("expected", expected);
  for (const Tensor* tensor : {&actual, &expected}) refuse_waiting_in_capture(check.op(), tensor->device());
  check.that(actual.shape() == expected.shape(), "shapes must be equal, but actual is ", about(actual),
             " and expected is ", about(expected));
}

double precision_of(DType dtype) {
  switch (dtype) {
    case bf16: return 0.025;
    case f16: return 0.004;
    case f32: return 1e-4;
    case f64: return 1e-10;
    default: return 0;
  }
}

Mismatches find_mismatches(const Checks& check, const Tensor& actual, const Tensor& expected,
                           const Tolerance& tolerance) {
  const bool floats = check_same_kind(check, actual, expected);
  const double rtol = tolerance.rtol.value_or(default_rtol(actual.dtype()));
  check.that(rtol >= 0 && tolerance.atol.value_or(0) >= 0 && tolerance.reduce_dim >= 0,
             "rtol, atol and reduce_dim must be 0 or more, but are ", rtol, ", ", tolerance.atol.value_or(0),
             " and ", tolerance.reduce_dim);
  if (!floats) return unequal_integers(actual, expected);
  if (tolerance.atol) {
    const double atol = *tolerance.atol * static_cast<double>(tolerance.reduce_dim);
    return MismatchFinder<double>(fixed_allowance(atol, rtol, tolerance.equal_nan))
        .scan(actual, expected, actual.dtype());
  }

  // A high quantile, since the fraction is small, and gradients often have long tails.
  const Magnitudes magnitudes(expected, 0.9);
  const double fraction = default_fraction(
      expected.dtype() == f32 && actual.dtype() == f64 ? f32 : actual.dtype(), tolerance.reduce_dim);
  // A given rtol replaces the term fraction * |expected|.
  const double own = tolerance.rtol ? fraction : 0;
  const auto atol = [&](int64_t /*position*/, double value) {
    return magnitudes.allowance(fraction, value) - (own * std::abs(value));
  };
  const auto formula = tolerance.rtol ? message(fraction, " * the typical size of ", magnitudes.typical())
                                      : magnitudes.formula(fraction);
  Mismatches found =
      find_mismatches_beyond(check, actual, expected, {rtol, atol, formula, tolerance.equal_nan});
  if (found.count > 0) {
    found.description +=
        "\n  the default atol follows the expected values. If they are zero, or left over from far larger "
        "terms, give an atol of those terms' rounding";
  }
  return found;
}

Mismatches find_mismatches_beyond(const Checks& check, const Tensor& actual, const Tensor& expected,
                                  const Allowance& allowance) {
  if (!check_same_kind(check, actual, expected)) return unequal_integers(actual, expected);
  constexpr double kMinUlps = 8;
  const double ulp = subnormal_ulp(actual.dtype());
  const double largest = Magnitudes(expected).largest();
  if (largest == 0 || largest >= kMinUlps * ulp) {
    return MismatchFinder<double>(allowance, ulp).scan(actual, expected, actual.dtype());
  }
  Mismatches found = MismatchFinder<double>(allowance).scan(actual, expected, expected.dtype());
  if (found.count > 0) {
    found.description += message("\n  all that is expected underflows ", actual.dtype(), ": the largest is ",
                                 largest, ". Scale the data up, or use a wider dtype");
  }
  return found;
}

double relative_rms_error(const Tensor& actual, const Tensor& expected, bool equal_nan) {
  // The square of any double is within a long double's range.
  long double squared_errors = 0;
  long double squared_expected = 0;
  const auto add = [&](long double a, long double e, double /*rounded*/) {
    if ((std::isinf(e) && a == e) || (equal_nan && std::isnan(a) && std::isnan(e))) return;
    squared_errors += (a - e) * (a - e);
    squared_expected += e * e;
  };
  for_each_element<double>(actual, expected, expected.dtype(), add);
  return squared_errors == 0 ? 0 : static_cast<double>(std::sqrt(squared_errors / squared_expected));
}

CheckReport::Row row_of(std::string name, const Tensor& actual, const Tensor& expected,
                        const Mismatches& mismatches, bool equal_nan) {
  return {.name = std::move(name),
          .shape = actual.shape(),
          .mismatches = mismatches.count,
          .max_abs_error = mismatches.max_abs_error,
          .error_ratio = relative_rms_error(actual, expected, equal_nan)};
}

}  // namespace backreel::detail
