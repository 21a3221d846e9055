#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/common/chain_rule.h"
#include "ops/common/reduce_params.h"
#include "ops/common/row_params.h"

namespace backreel::detail {

// A sum of the squares of doubles, in three ranges that are each scaled to fit (Blue, 1978).
struct RangedSquares {
  static constexpr double kLimit = 0x1p450, kScale = 0x1p600;

  double small, medium, large;

  static BACKREEL_HOST_DEVICE RangedSquares of(double x) {
    if (std::abs(x) > kLimit) return {0, 0, (x / kScale) * (x / kScale)};
    if (std::abs(x) < 1 / kLimit) return {(x * kScale) * (x * kScale), 0, 0};
    return {0, x * x, 0};
  }
  BACKREEL_HOST_DEVICE RangedSquares operator+(const RangedSquares& other) const {
    return {small + other.small, medium + other.medium, large + other.large};
  }
  BACKREEL_HOST_DEVICE double root() const {
    if (large != 0) return std::sqrt(large + (medium / kScale / kScale)) * kScale;
    return medium != 0 ? std::sqrt(medium + (small / kScale / kScale)) : std::sqrt(small) / kScale;
  }
};

// For ReduceParams. A double holds the square of any narrower float.
struct Norm {
  DType dtype;
  const void* in;
  void* out;

  template <class T>
  struct Reducer;
  void visit(const auto& body) const {
    visit_float(dtype, [&]<class T>() { body(Reducer<T>{*this}); });
  }
};

template <class T>
struct Norm::Reducer : Norm {
  static constexpr bool kIsRanged = std::is_same_v<T, double>;
  using State = std::conditional_t<kIsRanged, RangedSquares, double>;

  static BACKREEL_HOST_DEVICE State identity() { return {}; }
  BACKREEL_HOST_DEVICE State load(int64_t offset, int64_t /*position*/) const {
    const double x = widen(static_cast<const T*>(in)[offset]);
    if constexpr (kIsRanged) {
      return RangedSquares::of(x);
    } else {
      return x * x;
    }
  }
  static BACKREEL_HOST_DEVICE State merge(State a, State b) { return a + b; }
  BACKREEL_HOST_DEVICE void store(int64_t index, State squares) const {
    if constexpr (kIsRanged) {
      static_cast<T*>(out)[index] = squares.root();
    } else {
      static_cast<T*>(out)[index] = convert<T>(std::sqrt(squares));
    }
  }
};

// Divides by a row's max(norm, eps). Both sides are first scaled by a power of two to near 1, so that the
// quotient is right even where the norm is out of range.
template <class W>
struct RowDivisor {
  W scale, divisor;
  bool is_eps;

  template <class Group, class Row>
  static BACKREEL_HOST_DEVICE RowDivisor of(const Group& group, const Row& x, double eps) {
    constexpr int kMaxExponent = std::numeric_limits<W>::max_exponent - 2;
    const W largest = std::max(group.max([&](auto i) { return std::abs(x[i]); }), static_cast<W>(eps));
    const W scale = std::ldexp(W{1}, -std::clamp(std::ilogb(largest), -kMaxExponent, +kMaxExponent));
    const double norm = std::sqrt(group.sum([&](auto i) { return (x[i] * scale) * (x[i] * scale); }));
    const auto divisor = static_cast<W>(std::max(norm, eps * scale));
    // With no eps, a row of zeros gives zeros.
    return {scale, divisor == 0 ? std::numeric_limits<W>::infinity() : divisor, norm < eps * scale};
  }

  BACKREEL_HOST_DEVICE W divide(W x) const { return x * scale / divisor; }
};

// For RowParams. Times the gradient of each row's norm, it is that norm's backward too.
struct Normalize {
  DType dtype;
  const void* in;
  double eps;
  const void* factors;  // One for each row, or null.
  void* out;

  template <class T, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t row) const {
    const auto x = group.load(in, row);
    const Wide<T> factor = factors == nullptr ? 1 : widen(static_cast<const T*>(factors)[row]);
    const auto by_norm = RowDivisor<Wide<T>>::of(group, x, eps);
    group.store(out, row, [&](auto i) { return unless_zero(factor, factor * by_norm.divide(x[i])); });
  }
};

// The part of dy that is orthogonal to the row, over the norm.
struct NormalizeGradient {
  DType dtype;
  const void* in;
  double eps;
  const void* grad_output;
  void* grad_input;

  template <class T, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t row) const {
    const auto x = group.load(in, row);
    const auto dy = group.load(grad_output, row);
    const auto by_norm = RowDivisor<Wide<T>>::of(group, x, eps);
    const double dot = group.sum([&](auto i) { return dy[i] * by_norm.divide(x[i]); });
    const auto along = static_cast<Wide<T>>(by_norm.is_eps ? 0 : dot);
    group.store(grad_input, row, [&](auto i) {
      return (dy[i] - (along * by_norm.divide(x[i]))) / by_norm.divisor * by_norm.scale;
    });
  }
};

}  // namespace backreel::detail
