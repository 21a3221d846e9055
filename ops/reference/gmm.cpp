#include <backreel/reference.h>

#include "ops/reference/host_values.h"

namespace backreel::reference {
namespace {

struct Group {
  int64_t index, first_row, rows;
};

std::vector<Group> groups_of(const Checks& check, const Tensor& a, const Tensor& b, const Tensor& batch_sizes,
                             bool trans_b) {
  check.rank("a", a, 2, "[M, K]");
  check.rank("b", b, 3, "[G, K, N], or [G, N, K] with trans_b");
  check.that(a.size(1) == b.size(trans_b ? 2 : 1), "a and b must have one K, but are ", about(a), " and ",
             about(b));
  std::vector<Group> groups;
  int64_t next_row = 0;
  for (const int64_t rows : integers(check, "batch_sizes", batch_sizes, {b.size(0)})) {
    check.that(rows >= 0 && rows <= a.size(0) - next_row, "batch_sizes[", groups.size(),
               "] must be from 0 to the ", a.size(0) - next_row, " rows that remain, but is ", rows);
    groups.push_back({std::ssize(groups), next_row, rows});
    next_row += rows;
  }
  check.that(next_row == a.size(0), "batch_sizes must add up to ", a.size(0), ", but add up to ", next_row);
  return groups;
}

// The group's matrix as [K, N], however b stores it.
Matrix weights_of(const HostMatrix& b, const Group& group, bool trans_b) {
  const int64_t height = b.tensor().size(1);
  const Matrix stored = b.matrix().middleRows(group.index * height, height);
  return trans_b ? Matrix(stored.transpose()) : stored;
}

Matrix rows_of(const HostMatrix& values, const Group& group) {
  return values.matrix().middleRows(group.first_row, group.rows);
}

Matrix gemm(const Matrix& left, const Matrix& right) { return left * right; }

struct Activated {
  double value, gradient;
};

// The activation of y, and y's gradient if the result's is `grad`.
Activated activate(Activation activation, double y, double grad = 0) {
  if (activation == Activation::none) return {y, grad};
  if (activation == Activation::relu) return y <= 0 ? Activated{} : Activated{y, grad};
  if (activation == Activation::squared_relu) return y <= 0 ? Activated{} : Activated{y * y, 2 * y * grad};
  Checks("reference::gmm").fail("there is no activation number ", static_cast<int>(activation));
}

}  // namespace

Tensor gmm(const Tensor& a, const Tensor& b, const Tensor& batch_sizes, const GmmOptions& options) {
  const std::vector<Group> groups = groups_of(Checks("reference::gmm"), a, b, batch_sizes, options.trans_b);
  const HostMatrix inputs(a);
  const HostMatrix weights(b);
  const HostMatrix out = HostMatrix::zeros({a.size(0), b.size(options.trans_b ? 1 : 2)});
  for (const Group& group : groups) {
    out.matrix().middleRows(group.first_row, group.rows) =
        gemm(rows_of(inputs, group), weights_of(weights, group, options.trans_b));
  }
  out.matrix() = out.matrix().unaryExpr([&](double y) { return activate(options.activation, y).value; });
  return out.tensor();
}

// With y = a w for a group: da = dy w^T and dw = a^T dy.
GmmGrads gmm_backward(const Tensor& dy, const Tensor& a, const Tensor& b, const Tensor& batch_sizes,
                      const GmmOptions& options) {
  constexpr Checks check("reference::gmm_backward");
  const std::vector<Group> groups = groups_of(check, a, b, batch_sizes, options.trans_b);
  const Shape out_shape{a.size(0), b.size(options.trans_b ? 1 : 2)};
  check.that(dy.defined() && dy.shape() == out_shape, "dy must be ", out_shape, ", but is ", about(dy));

  const HostMatrix grads(dy);
  const HostMatrix inputs(a);
  const HostMatrix weights(b);
  const HostMatrix da = HostMatrix::zeros(a.shape());
  const HostMatrix db = HostMatrix::zeros(b.shape());
  for (const Group& group : groups) {
    const Matrix w = weights_of(weights, group, options.trans_b);
    Matrix grad = rows_of(grads, group);
    if (options.activation != Activation::none) {
      grad = grad.binaryExpr(gemm(rows_of(inputs, group), w),
                             [&](double g, double y) { return activate(options.activation, y, g).gradient; });
    }
    da.matrix().middleRows(group.first_row, group.rows) = gemm(grad, w.transpose());
    const Matrix dw = gemm(rows_of(inputs, group).transpose(), grad);
    db.matrix().middleRows(group.index * b.size(1), b.size(1)) =
        options.trans_b ? Matrix(dw.transpose()) : dw;
  }
  return {.da = da.tensor(), .db = db.tensor()};
}

}  // namespace backreel::reference
