#include <backreel/reference/rwkv.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "core/cpu/parallel.h"
#include "ops/reference/boundaries.h"
#include "ops/reference/host_values.h"

namespace backreel::reference {
namespace {

using Column = Eigen::VectorXd;

// One head of one sequence. Rows are those of HostMatrix.
struct Head {
  int64_t index, first_row, tokens, heads;

  int64_t row(int64_t token) const { return first_row + (token * heads); }
  auto part_of(const HostMatrix& states) const {
    const int64_t width = states.tensor().size(2);
    return states.matrix().middleRows(index * width, width);
  }
};

struct Token {
  Column r, decay, k, v, a, b;

  Matrix advance(const Matrix& state) const {
    const Column read = state.transpose() * a;
    return (decay.asDiagonal() * state) + b.lazyProduct(read.transpose()) + k.lazyProduct(v.transpose());
  }
};

class Problem {
 public:
  Problem(const Checks& check, const std::vector<Tensor>& inputs, const Tensor& cu_seqlens) : check_(check) {
    const Tensor& r = inputs[0];
    check.rank("r", r, 4, "[B, T, H, K]");
    check.rank("v", inputs[3], 4, "[B, T, H, V]");
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Shape shape{r.size(0), r.size(1), r.size(2), inputs[i == 3 ? 3 : 0].size(3)};
      check.that(inputs[i].defined() && inputs[i].shape() == shape, "rwkvab"[i], " must be ", shape,
                 ", but is ", about(inputs[i]));
      inputs_.emplace_back(inputs[i]);
    }
    boundaries_ = boundaries_of(check, r, cu_seqlens);
    state_shape_ = {std::ssize(boundaries_) - 1, r.size(2), r.size(3), inputs[3].size(3)};
  }

  // A copy of x, or zeros if it is undefined.
  HostMatrix copy_of(std::string_view role, const Tensor& x, const Shape& shape) const {
    if (!x.defined()) return HostMatrix::zeros(shape);
    check_.that(x.shape() == shape, role, " must be ", shape, ", but is ", about(x));
    return HostMatrix(x.detach().clone());
  }
  HostMatrix states(std::string_view role, const Tensor& x) const { return copy_of(role, x, state_shape_); }

  Token token(int64_t row) const {
    const auto input = [&](size_t i) -> Column { return inputs_[i].matrix().row(row); };
    // Eigen's own exp does not give 0 for -inf.
    const Column decay = input(1).unaryExpr([](double w) { return std::exp(w); });
    return {.r = input(0), .decay = decay, .k = input(2), .v = input(3), .a = input(4), .b = input(5)};
  }

  void for_each_head(const std::function<void(const Head&)>& visit) const {
    const int64_t heads = state_shape_[1];
    const int64_t elements = inputs_[0].tensor().size(1) * state_shape_[2] * state_shape_[3];
    detail::cpu::parallel_for_each(state_shape_[0] * heads, elements, [&](int64_t index) {
      const int64_t start = boundaries_[index / heads];
      visit({.index = index,
             .first_row = (start * heads) + (index % heads),
             .tokens = boundaries_[(index / heads) + 1] - start,
             .heads = heads});
    });
  }

 private:
  Checks check_;
  std::vector<HostMatrix> inputs_;
  std::vector<int64_t> boundaries_;
  Shape state_shape_;
};

}  // namespace

Rwkv7 rwkv7(const Tensor& r, const Tensor& w, const Tensor& k, const Tensor& v, const Tensor& a,
            const Tensor& b, const Rwkv7Options& options) {
  const Problem problem(Checks("reference::rwkv7"), {r, w, k, v, a, b}, options.cu_seqlens);
  const HostMatrix states = problem.states("state", options.state);
  const HostMatrix y = HostMatrix::zeros(v.shape());
  problem.for_each_head([&](const Head& head) {
    Matrix state = head.part_of(states);
    for (int64_t t = 0; t < head.tokens; ++t) {
      const Token x = problem.token(head.row(t));
      state = x.advance(state);
      y.matrix().row(head.row(t)) = options.scale * Column(state.transpose() * x.r);
    }
    head.part_of(states) = state;
  });
  return {.y = y.tensor(), .state = states.tensor()};
}

// A token takes the state S to S' = diag(decay) S + b u^T + k v^T, where u = S^T a. With G the gradient of
// S': dk = G v, dv = G^T k, db = G u, du = G^T b, da = S du, and S's gradient is diag(decay) G + a du^T.
Rwkv7Grads rwkv7_backward(const Tensor& dy, const Tensor& dstate_out, const Tensor& r, const Tensor& w,
                          const Tensor& k, const Tensor& v, const Tensor& a, const Tensor& b,
                          const Rwkv7Options& options) {
  const Problem problem(Checks("reference::rwkv7_backward"), {r, w, k, v, a, b}, options.cu_seqlens);
  const HostMatrix initial = problem.states("state", options.state);
  const HostMatrix dstates = problem.states("dstate_out", dstate_out);
  const HostMatrix y_grads = problem.copy_of("dy", dy, v.shape());
  const HostMatrix dr = HostMatrix::zeros(r.shape());
  const HostMatrix dw = HostMatrix::zeros(r.shape());
  const HostMatrix dk = HostMatrix::zeros(r.shape());
  const HostMatrix dv = HostMatrix::zeros(v.shape());
  const HostMatrix da = HostMatrix::zeros(r.shape());
  const HostMatrix db = HostMatrix::zeros(r.shape());

  const auto step_back = [&](int64_t row, const Matrix& state, Matrix& grad) {
    const Token x = problem.token(row);
    const Column y_grad = options.scale * y_grads.matrix().row(row);
    grad += x.r.lazyProduct(y_grad.transpose());
    const Column u = state.transpose() * x.a;
    const Column du = grad.transpose() * x.b;
    dr.matrix().row(row) = Column(x.advance(state) * y_grad);
    dw.matrix().row(row) = x.decay.cwiseProduct(grad.cwiseProduct(state).rowwise().sum());
    dk.matrix().row(row) = Column(grad * x.v);
    dv.matrix().row(row) = Column(grad.transpose() * x.k);
    da.matrix().row(row) = Column(state * du);
    db.matrix().row(row) = Column(grad * u);
    grad = (x.decay.asDiagonal() * grad) + x.a.lazyProduct(du.transpose());
  };
  // Undoes tokens [begin, end) by halves, so that it holds one state for each level.
  const std::function<void(const Head&, int64_t, int64_t, const Matrix&, Matrix&)> run_back =
      [&](const Head& head, int64_t begin, int64_t end, const Matrix& state, Matrix& grad) {
        if (end - begin == 1) return step_back(head.row(begin), state, grad);
        const int64_t middle = (begin + end) / 2;
        Matrix later = state;
        for (int64_t t = begin; t < middle; ++t) later = problem.token(head.row(t)).advance(later);
        run_back(head, middle, end, later, grad);
        run_back(head, begin, middle, state, grad);
      };
  problem.for_each_head([&](const Head& head) {
    Matrix grad = head.part_of(dstates);
    if (head.tokens > 0) run_back(head, 0, head.tokens, head.part_of(initial), grad);
    head.part_of(dstates) = grad;
  });
  return {.dr = dr.tensor(),
          .dw = dw.tensor(),
          .dk = dk.tensor(),
          .dv = dv.tensor(),
          .da = da.tensor(),
          .db = db.tensor(),
          .dstate = dstates.tensor()};
}

}  // namespace backreel::reference
