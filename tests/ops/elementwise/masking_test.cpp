#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using Unary = Tensor (*)(const Tensor&);

DEVICE_TEST("masking: a zero incoming gradient gives zero, whatever the derivative") {
  const std::vector<Unary> functions{
      [](const Tensor& x) { return log(x); },
      [](const Tensor& x) { return sqrt(x); },
      [](const Tensor& x) { return exp(x); },
      [](const Tensor& x) { return pow(x, -1.5); },
      [](const Tensor& x) { return square(x) + squared_relu(x) + abs(x); },
      [](const Tensor& x) { return sin(x) + cos(x) + tanh(x) + sigmoid(x) + silu(x) + gelu(x); },
      [](const Tensor& x) { return (1 / x) + (x / 0.0) + (x * kInf); },
      [](const Tensor& x) { return x * log(x); },
      [](const Tensor& x) { return (x * x.detach()) + (x.detach() * x) + x; },
      [](const Tensor& x) { return sin(x) / x; },
      [](const Tensor& x) { return x.slice(0, 0, 1) * log(x); },
      [](const Tensor& x) { return token_mix(x.reshape({1, 1, -1}), x).reshape({-1}); },
      [](const Tensor& x) { return mse_loss(x, zeros_like(x), {.reduction = Reduction::none}); },
      [](const Tensor& x) { return nearest_with_distances(x, x.slice(0, 0, 1)).squared_distances; }};
  for (const DType dtype : kFloats) {
    for (size_t i = 0; i < functions.size(); ++i) {
      // With 8 elements, both gradients of a product come from one kernel.
      for (const int64_t count : {5, 8}) {
        INFO("function ", i, " in ", printed(dtype));
        const Tensor x =
            leaf(floats({0, -1, kInf, -kInf, kNan, 1e30, 1e-30, 1}, {8}, device, dtype).slice(0, 0, count));
        const Tensor y = functions[i](x);
        y.backward(zeros_like(y));
        expect_exact(x.grad(), zeros_like(x));
      }
    }
  }
}

DEVICE_TEST("masking: the branch that where does not take leaves the other's gradient alone") {
  for (const DType dtype : kFloats) {
    Tensor x = leaf(floats({0, -2, 1, 4}, {4}, device, dtype));
    sum(where(x > 0, log(x), 0)).backward();
    expect_values(x.grad(), {0, 0, 1, 0.25});
    x.clear_grad();
    sum(log(x.slice(0, 0, 1))).backward();
    expect_values(x.grad(), {kInf, 0, 0, 0});
  }
}

DEVICE_TEST("masking: a matrix product keeps IEEE's rule") {
  const Tensor a = leaf(ones({1, 1}, {.device = device}));
  matmul(a, floats({kInf}, {1, 1}, device)).backward(zeros_like(a));
  expect_values(a.grad(), {kNan});
}

DEVICE_TEST("masking: a row that is all -inf has probabilities and gradients of zero") {
  const std::vector<std::pair<Unary, double>> cases{
      {[](const Tensor& x) { return softmax(x, 1); }, 0},
      {[](const Tensor& x) { return log_softmax(x, 1); }, -kInf},
      {[](const Tensor& x) { return logsumexp(x, 1); }, -kInf},
      {[](const Tensor& x) { return cross_entropy(x, tensor({0, 1}), {.reduction = Reduction::none}); },
       kInf}};
  for (const DType dtype : kFloats) {
    for (const int64_t width : {3, 64, 4096, 20000}) {
      for (const auto& [function, value] : cases) {
        const Tensor plain = leaf(normal({2, width}, device, dtype));
        const Tensor masked = leaf(plain.detach().clone());
        masked.detach().select(0, 0).fill_(-kInf);
        const Tensor y = function(masked);
        const Tensor dy = normal(y.shape(), device, dtype);
        const Tensor unmasked = function(plain);
        y.backward(dy);
        unmasked.backward(dy);
        expect_exact(y.select(0, 0), full(y.select(0, 0).shape(), value));
        expect_exact(masked.grad().select(0, 0), zeros({width}));
        expect_same_bits(y.select(0, 1), unmasked.select(0, 1));
        expect_same_bits(masked.grad().select(0, 1), plain.grad().select(0, 1));
      }
    }
  }
  expect_values(softmax(floats({-kInf, kNan}, {2}, device), 0), {kNan, kNan});
}

DEVICE_TEST("masking: a term of a loss that is masked afterwards sends no gradient") {
  const Tensor logits = leaf(floats({0, 0, kInf, 0}, {2, 2}, device));
  const Tensor terms = cross_entropy(logits, tensor({0, 0}), {.reduction = Reduction::none});
  sum(where(tensor({true, false}).to(device), terms, 0)).backward();
  expect_values(logits.grad(), {-0.5, 0.5, 0, 0});
}

DEVICE_TEST("masking: a mean loss over nothing is zero") {
  for (const DType dtype : kFloats) {
    const Tensor logits = leaf(normal({2, 5}, device, dtype));
    const Tensor loss = cross_entropy(logits, integers({-100, -100}, device));
    loss.backward();
    expect_values(loss, {0});
    expect_exact(logits.grad(), zeros_like(logits));
    expect_values(mse_loss(logits.slice(0, 2), logits.slice(0, 2)), {0});
  }
}

}  // namespace
}  // namespace backreel::testing
