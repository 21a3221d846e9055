#include <backreel/reference/moe.h>

#include <cmath>
#include <numbers>

#include "ops/reference/host_values.h"

namespace backreel::reference {
namespace {

Matrix gemm(const Matrix& left, const Matrix& right) { return left * right; }

struct Curve {
  double value, slope;
};

// The activation's function of one number: of the gate, or of `up` where there is no gate.
Curve curve_at(double z, ExpertActivation activation) {
  if (activation == ExpertActivation::squared_relu) return z <= 0 ? Curve{} : Curve{z * z, 2 * z};
  if (activation == ExpertActivation::swiglu) {
    const double sigmoid = 1 / (1 + std::exp(-z));
    return {z * sigmoid, sigmoid * (1 + (z * (1 - sigmoid)))};
  }
  const double cdf = std::erfc(-z / std::numbers::sqrt2) / 2;
  const double density = std::exp(-z * z / 2) / std::sqrt(2 * std::numbers::pi);
  return {z * cdf, cdf + (z * density)};
}

// The checked arguments. A slot is one choice of one token: a position in `experts`.
struct Layer {
  Layer(const Checks& check, const Tensor& x, const Tensor& experts, const Tensor& weights,
        const Tensor& gate_up, const Tensor& down, const MoeOptions& options)
      : activation(options.activation),
        is_gated(activation == ExpertActivation::swiglu || activation == ExpertActivation::geglu) {
    check.that(is_gated || activation == ExpertActivation::squared_relu, "there is no activation number ",
               static_cast<int>(activation));
    check.rank("x", x, 2, "[T, D]");
    check.rank("weights", weights, 2, "[T, K]");
    check.rank("down", down, 3, "[E, D, N]");
    check.that(weights.size(0) == x.size(0), "weights must be [T, K] for x ", about(x), ", but are ",
               about(weights));
    check.that(down.size(1) == x.size(1), "down must be [E, D, N] for x ", about(x), ", but is ",
               about(down));
    const Shape shape{down.size(0), down.size(2) * (is_gated ? 2 : 1), x.size(1)};
    check.that(gate_up.defined() && gate_up.shape() == shape, "gate_up must be ", shape, " for down ",
               about(down), " and this activation, but is ", about(gate_up));
    check.that(!options.residual.defined() || options.residual.shape() == x.shape(), "the residual must be ",
               x.shape(), ", but is ", about(options.residual));

    choices = weights.size(1);
    slots_of_expert.resize(down.size(0));
    const std::vector<int64_t> ids = integers(check, "experts", experts, weights.shape());
    for (int64_t slot = 0; slot < std::ssize(ids); ++slot) {
      check.that(ids[slot] >= -1 && ids[slot] < down.size(0), "experts must be from -1 to ", down.size(0) - 1,
                 ", but the one at position ", slot, " is ", ids[slot]);
      if (ids[slot] >= 0) slots_of_expert[ids[slot]].push_back(slot);
    }
  }

  ExpertActivation activation;
  bool is_gated;
  int64_t choices = 0;
  std::vector<std::vector<int64_t>> slots_of_expert;
};

Eigen::Map<Matrix> matrix_of(const HostMatrix& stack, int64_t expert) {
  const int64_t height = stack.tensor().size(1);
  return {stack.matrix().middleRows(expert * height, height).data(), height, stack.tensor().size(2)};
}

// One expert's forward pass, with a row for each slot that names it.
struct Expert {
  Expert(const Layer& layer, int64_t index, const HostMatrix& x, const HostMatrix& gate_up,
         const HostMatrix& down)
      : slots(layer.slots_of_expert[index]), choices(layer.choices), inputs(rows_of(x)) {
    const Matrix projected = gemm(inputs, matrix_of(gate_up, index).transpose());
    const int64_t width = down.tensor().size(2);
    const Matrix gate = projected.leftCols(width);
    up = layer.is_gated ? Matrix(projected.rightCols(width)) : Matrix(Matrix::Ones(inputs.rows(), width));
    curve = gate.unaryExpr([&](double z) { return curve_at(z, layer.activation).value; });
    slope = gate.unaryExpr([&](double z) { return curve_at(z, layer.activation).slope; });
    hidden = curve.cwiseProduct(up);
    outputs = gemm(hidden, matrix_of(down, index).transpose());
  }

  int64_t rows() const { return std::ssize(slots); }
  int64_t token(int64_t row) const { return slots[row] / choices; }
  double& at_slot(const HostMatrix& by_slot, int64_t row) const {
    return by_slot.matrix().data()[slots[row]];
  }

  Matrix rows_of(const HostMatrix& by_token) const {
    Matrix gathered(rows(), by_token.matrix().cols());
    for (int64_t row = 0; row < rows(); ++row) gathered.row(row) = by_token.matrix().row(token(row));
    return gathered;
  }

  std::vector<int64_t> slots;
  int64_t choices;
  Matrix inputs, up, curve, slope, hidden, outputs;
};

}  // namespace

Tensor moe(const Tensor& x, const Tensor& experts, const Tensor& weights, const Tensor& gate_up,
           const Tensor& down, const MoeOptions& options) {
  const Layer layer(Checks("reference::moe"), x, experts, weights, gate_up, down, options);
  const HostMatrix tokens(x);
  const HostMatrix shares(weights);
  const HostMatrix first(gate_up);
  const HostMatrix second(down);
  const HostMatrix y = HostMatrix::zeros(x.shape());
  for (int64_t index = 0; index < down.size(0); ++index) {
    if (layer.slots_of_expert[index].empty()) continue;
    const Expert expert(layer, index, tokens, first, second);
    for (int64_t row = 0; row < expert.rows(); ++row) {
      y.matrix().row(expert.token(row)) += expert.at_slot(shares, row) * expert.outputs.row(row);
    }
  }
  if (options.residual.defined()) y.matrix() += HostMatrix(options.residual).matrix();
  return y.tensor();
}

MoeGrads moe_backward(const Tensor& dy, const Tensor& x, const Tensor& experts, const Tensor& weights,
                      const Tensor& gate_up, const Tensor& down, const MoeOptions& options) {
  constexpr Checks check("reference::moe_backward");
  const Layer layer(check, x, experts, weights, gate_up, down, options);
  check.that(dy.defined() && dy.shape() == x.shape(), "dy must be ", x.shape(), ", but is ", about(dy));
  const HostMatrix grads(dy);
  const HostMatrix tokens(x);
  const HostMatrix shares(weights);
  const HostMatrix first(gate_up);
  const HostMatrix second(down);
  const HostMatrix dx = HostMatrix::zeros(x.shape());
  const HostMatrix dweights = HostMatrix::zeros(weights.shape());
  const HostMatrix dgate_up = HostMatrix::zeros(gate_up.shape());
  const HostMatrix ddown = HostMatrix::zeros(down.shape());
  for (int64_t index = 0; index < down.size(0); ++index) {
    if (layer.slots_of_expert[index].empty()) continue;
    const Expert expert(layer, index, tokens, first, second);
    Matrix doutputs = expert.rows_of(grads);
    for (int64_t row = 0; row < expert.rows(); ++row) {
      expert.at_slot(dweights, row) = doutputs.row(row).dot(expert.outputs.row(row));
      doutputs.row(row) *= expert.at_slot(shares, row);
    }
    matrix_of(ddown, index) = gemm(doutputs.transpose(), expert.hidden);

    const Matrix dhidden = gemm(doutputs, matrix_of(second, index));
    Matrix dprojected(expert.rows(), gate_up.size(1));
    dprojected.leftCols(down.size(2)) = dhidden.cwiseProduct(expert.up).cwiseProduct(expert.slope);
    if (layer.is_gated) dprojected.rightCols(down.size(2)) = dhidden.cwiseProduct(expert.curve);
    matrix_of(dgate_up, index) = gemm(dprojected.transpose(), expert.inputs);

    const Matrix dinputs = gemm(dprojected, matrix_of(first, index));
    for (int64_t row = 0; row < expert.rows(); ++row) dx.matrix().row(expert.token(row)) += dinputs.row(row);
  }
  return {.dx = dx.tensor(),
          .dweights = dweights.tensor(),
          .dgate_up = dgate_up.tensor(),
          .ddown = ddown.tensor()};
}

}  // namespace backreel::reference
