#include <backreel/reference.h>

#include <cmath>

#include "ops/reference/host_values.h"

namespace backreel::reference {
namespace {

using Row = Eigen::Array<double, 1, Eigen::Dynamic>;

// A gain or a bias, where an undefined one stands for `absent` everywhere.
Row weights_or(const Checks& check, const Tensor& weights, const Tensor& x, double absent) {
  check.that(x.dim() > 0, "x must have an axis, but is ", about(x));
  if (!weights.defined()) return Row::Constant(x.size(-1), absent);
  check.that(weights.shape() == Shape{x.size(-1)}, "a gain or a bias must be [", x.size(-1), "], but is ",
             about(weights));
  return HostMatrix(weights).matrix();
}

// The columns of one group, in one row.
struct Group {
  int64_t row, first;
  Row normed;
  double deviation;

  auto in(const HostMatrix& values) const {
    return values.matrix().row(row).segment(first, normed.size()).array();
  }
  Row in(const Row& weights) const { return weights.segment(first, normed.size()); }
};

void for_each_group(const Checks& check, const Tensor& x, int64_t groups, double eps, const auto& body) {
  check.that(groups > 0 && x.size(-1) % groups == 0, "groups must divide ", x.size(-1), ", but is ", groups);
  const HostMatrix values(x);
  const int64_t width = x.size(-1) / groups;
  for (int64_t row = 0; row < values.matrix().rows(); ++row) {
    for (int64_t first = 0; first < x.size(-1); first += width) {
      Row centred = values.matrix().row(row).segment(first, width);
      centred -= centred.mean();
      centred -= centred.mean();  // What the first mean's rounding left.
      const double deviation = std::sqrt(centred.square().mean() + eps);
      body(Group{row, first, centred / deviation, deviation});
    }
  }
}

}  // namespace

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& gain, const Tensor& bias, double eps) {
  constexpr Checks check("reference::group_norm");
  const Row gains = weights_or(check, gain, x, 1);
  const Row biases = weights_or(check, bias, x, 0);
  const HostMatrix y = HostMatrix::zeros(x.shape());
  for_each_group(check, x, groups, eps, [&](const Group& group) {
    group.in(y) = (group.normed * group.in(gains)) + group.in(biases);
  });
  return y.tensor();
}

// With n the normed group of N features, dn_i / dx_j = ([i = j] - 1 / N - n_i n_j / N) / deviation.
NormGrads group_norm_backward(const Tensor& dy, const Tensor& x, int64_t groups, const Tensor& gain,
                              double eps) {
  constexpr Checks check("reference::group_norm_backward");
  check.that(dy.shape() == x.shape(), "dy must be ", x.shape(), ", but is ", about(dy));
  const Row gains = weights_or(check, gain, x, 1);
  const HostMatrix grads(dy);
  const HostMatrix dx = HostMatrix::zeros(x.shape());
  const HostMatrix gain_terms = HostMatrix::zeros(x.shape());
  for_each_group(check, x, groups, eps, [&](const Group& group) {
    const Row dn = group.in(grads)*group.in(gains);
    group.in(dx) = (dn - dn.mean() - (group.normed * (dn * group.normed).mean())) / group.deviation;
    group.in(gain_terms) = group.in(grads)*group.normed;
  });
  const auto column_sums = [&](const HostMatrix& terms) {
    const HostMatrix sums = HostMatrix::zeros({x.size(-1)});
    sums.matrix() = terms.matrix().colwise().sum();
    return sums.tensor();
  };
  return {.dx = dx.tensor(), .dgain = column_sums(gain_terms), .dbias = column_sums(grads)};
}

Tensor layer_norm(const Tensor& x, const Tensor& gain, const Tensor& bias, double eps) {
  return reference::group_norm(x, 1, gain, bias, eps);
}

NormGrads layer_norm_backward(const Tensor& dy, const Tensor& x, const Tensor& gain, double eps) {
  return group_norm_backward(dy, x, 1, gain, eps);
}

}  // namespace backreel::reference
