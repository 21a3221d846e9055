#include <backreel/reference/linear.h>

#include <algorithm>
#include <cmath>

#include "ops/reference/host_values.h"

namespace backreel::reference {
namespace {

constexpr int64_t kIgnored = -100;

Shape result_shape(const Checks& check, const Tensor& x, const Tensor& weight) {
  check.rank("the weight", weight, 2, "[out, in]");
  check.that(x.defined() && x.dim() > 0 && x.size(-1) == weight.size(1),
             "x must be [..., in] for the weight ", about(weight), ", but is ", about(x));
  Shape shape = x.shape();
  shape[shape.size() - 1] = weight.size(0);
  return shape;
}

Matrix gemm(const Matrix& left, const Matrix& right) { return left * right; }

// The head, row by row. An ignored row has zeros for its x, its loss and its gradient.
struct Head {
  Head(const Checks& check, const Tensor& given, const Tensor& weight, const Tensor& targets)
      : grad_logits(HostMatrix::zeros(result_shape(check, given, weight))),
        x(given.detach().clone()),
        losses(HostMatrix::zeros({given.size(0)})) {
    check.rank("x", given, 2, "[n, width]");
    const std::vector<int64_t> classes = integers(check, "targets", targets, {given.size(0)});
    const HostMatrix logits(reference::linear(given, weight));
    for (int64_t row = 0; row < given.size(0); ++row) {
      const int64_t target = classes[row];
      if (target == kIgnored) {
        x.matrix().row(row).setZero();
        continue;
      }
      check.that(target >= 0 && target < weight.size(0), "targets must be from 0 to ", weight.size(0) - 1,
                 ", but targets[", row, "] is ", target);
      ++count;
      const Matrix shifted = logits.matrix().row(row).array() - logits.matrix().row(row).maxCoeff();
      const Matrix exps = shifted.array().exp();
      losses.matrix()(0, row) = std::log(exps.sum()) - shifted(0, target);
      grad_logits.matrix().row(row) = exps / exps.sum();
      grad_logits.matrix()(row, target) -= 1;
    }
  }

  double divisor(const LossOptions& options) const {
    return options.reduction == Reduction::mean ? std::max(count, 1.0) : 1;
  }

  HostMatrix grad_logits, x, losses;
  double count = 0;
};

}  // namespace

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  constexpr Checks check("reference::linear");
  const HostMatrix y = HostMatrix::zeros(result_shape(check, x, weight));
  y.matrix() = gemm(HostMatrix(x).matrix(), HostMatrix(weight).matrix().transpose());
  if (bias.defined()) {
    check.that(bias.shape() == Shape{weight.size(0)}, "the bias must be [out], but is ", about(bias));
    y.matrix().rowwise() += HostMatrix(bias).matrix().row(0);
  }
  return y.tensor();
}

LinearGrads linear_backward(const Tensor& dy, const Tensor& x, const Tensor& weight) {
  constexpr Checks check("reference::linear_backward");
  const Shape shape = result_shape(check, x, weight);
  check.that(dy.defined() && dy.shape() == shape, "dy must be ", shape, ", but is ", about(dy));
  const HostMatrix grads(dy);
  const HostMatrix dx = HostMatrix::zeros(x.shape());
  const HostMatrix dweight = HostMatrix::zeros(weight.shape());
  const HostMatrix dbias = HostMatrix::zeros({weight.size(0)});
  dx.matrix() = gemm(grads.matrix(), HostMatrix(weight).matrix());
  dweight.matrix() = gemm(grads.matrix().transpose(), HostMatrix(x).matrix());
  dbias.matrix() = grads.matrix().colwise().sum();
  return {.dx = dx.tensor(), .dweight = dweight.tensor(), .dbias = dbias.tensor()};
}

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const LossOptions& options) {
  const Head head(Checks("reference::linear_cross_entropy"), x, weight, targets);
  if (options.reduction == Reduction::none) return head.losses.tensor();
  return full({}, head.losses.matrix().sum() / head.divisor(options), {.dtype = f64});
}

LinearGrads linear_cross_entropy_backward(const Tensor& dloss, const Tensor& x, const Tensor& weight,
                                          const Tensor& targets, const LossOptions& options) {
  constexpr Checks check("reference::linear_cross_entropy_backward");
  const Head head(check, x, weight, targets);
  const Shape shape = options.reduction == Reduction::none ? Shape{x.size(0)} : Shape{};
  check.that(dloss.defined() && dloss.shape() == shape, "dloss must be ", shape, ", but is ", about(dloss));
  const HostMatrix by_row(dloss.detach().expand({x.size(0)}));
  for (int64_t row = 0; row < x.size(0); ++row) {
    head.grad_logits.matrix().row(row) *= by_row.matrix()(0, row) / head.divisor(options);
  }
  return linear_backward(head.grad_logits.tensor(), head.x.tensor(), weight);
}

}  // namespace backreel::reference
