#include "comparison.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <span>

#include "capture.h"
#include "copy.h"
#include "pieces.h"

namespace backreel::detail {
namespace {

constexpr int64_t kPieceElements = int64_t{1} << 20;

// Calls visit(actual, expected) on every pair of elements, in order, as values of type T.
// `expected` passes through `expected_dtype` on the way.
template <class T, class Visitor>
void for_each_pair(const Tensor& actual, const Tensor& expected, DType expected_dtype, const Visitor& visit) {
  for_each_piece({actual, expected}, kPieceElements, [&](const Tensors& pieces) {
    const auto on_host = [](const Tensor& piece) { return dense(piece, dtype_of<T>(), Device::cpu()); };
    const Tensor actual_values = on_host(pieces[0]);
    const Tensor expected_values = on_host(dense(pieces[1], expected_dtype));
    const T* next_expected = expected_values.data<T>();
    for (const T value : std::span(actual_values.data<T>(), actual_values.numel())) {
      visit(value, *next_expected++);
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
  MismatchFinder(double atol, double rtol, bool equal_nan, std::span<const double> scales = {})
      : atol_(atol), rtol_(rtol), equal_nan_(equal_nan), scales_(scales) {}

  void compare(T actual, T expected) {
    const int64_t position = compared_++;
    if (actual == expected || (equal_nan_ && std::isnan(actual) && std::isnan(expected))) return;
    const auto error = static_cast<double>(distance(actual, expected));
    if (is_worse(error, found_.max_abs_error)) found_.max_abs_error = error;
    if (std::isfinite(error) && error <= allowed(expected, position)) return;
    ++found_.count;
    keep_worst(worst_absolute_, {error, position, actual, expected});
    keep_worst(worst_relative_,
               {error / std::abs(static_cast<double>(expected)), position, actual, expected});
  }

  Mismatches result(const Tensor& actual) {
    if (found_.count == 0) return found_;
    const int digits = actual.dtype() == f64 ? 17 : 9;
    const auto where = [&](const Element& element) {
      return message(std::setprecision(digits), " at index ", index_at(element.position, actual.shape()),
                     " (actual ", element.actual, ", expected ", element.expected, std::setprecision(6),
                     ", allowed difference ", allowed(element.expected, element.position), ")");
    };
    found_.description =
        message(found_.count, " of ", compared_, " elements of ", about(actual), " differ",
                "\n  worst absolute difference ", distance(worst_absolute_.actual, worst_absolute_.expected),
                where(worst_absolute_), "\n  worst relative difference ", worst_relative_.error,
                where(worst_relative_), "\n  allowed: ", atol_, scales_.empty() ? "" : " * scale", " + ",
                rtol_, " * |expected|");
    return found_;
  }

 private:
  struct Element {
    double error = -1;
    int64_t position = 0;
    T actual{}, expected{};
  };

  double allowed(T expected, int64_t position) const {
    const double scale = scales_.empty() ? 1 : scales_[std::min<size_t>(position, scales_.size() - 1)];
    return (atol_ * scale) + (rtol_ * std::abs(static_cast<double>(expected)));
  }

  static void keep_worst(Element& worst, const Element& candidate) {
    if (is_worse(candidate.error, worst.error)) worst = candidate;
  }

  double atol_, rtol_;
  bool equal_nan_;
  std::span<const double> scales_;
  int64_t compared_ = 0;
  Mismatches found_;
  Element worst_absolute_, worst_relative_;
};

template <class T>
Mismatches scan(MismatchFinder<T> finder, const Tensor& actual, const Tensor& expected,
                DType expected_dtype) {
  for_each_pair<T>(actual, expected, expected_dtype, [&](T a, T e) { finder.compare(a, e); });
  return finder.result(actual);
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
                           const Tolerance& tolerance, std::span<const double> scales) {
  check_comparable(check, actual, expected);
  const bool floats = is_floating_point(actual.dtype());
  check.that(floats == is_floating_point(expected.dtype()),
             "both must be floats or both integers, but actual is ", about(actual), " and expected is ",
             about(expected));
  const double rtol = tolerance.rtol.value_or(default_rtol(actual.dtype()));
  check.that(rtol >= 0 && tolerance.atol >= 0 && tolerance.reduce_dim >= 0,
             "rtol, atol and reduce_dim must be 0 or more, but are ", rtol, ", ", tolerance.atol, " and ",
             tolerance.reduce_dim);

  if (!floats) return scan(MismatchFinder<int64_t>(0, 0, false), actual, expected, expected.dtype());
  const double atol = tolerance.atol * static_cast<double>(tolerance.reduce_dim);
  return scan(MismatchFinder<double>(atol, rtol, tolerance.equal_nan, scales), actual, expected,
              actual.dtype());
}

RootMeanSquares root_mean_squares(const Tensor& actual, const Tensor& expected) {
  double squared_differences = 0;
  double squared_expected = 0;
  for_each_pair<double>(actual, expected, expected.dtype(), [&](double a, double e) {
    squared_differences += (a - e) * (a - e);
    squared_expected += e * e;
  });
  const auto count = static_cast<double>(std::max<int64_t>(actual.numel(), 1));
  return {.difference = std::sqrt(squared_differences / count),
          .expected = std::sqrt(squared_expected / count)};
}

}  // namespace backreel::detail
