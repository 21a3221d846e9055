#include <backreel/backreel.h>

#include <cmath>

#include "tests/api/as_a_user.h"

namespace {

br::Tensor row(const Values& numbers) { return br::tensor(numbers); }

bool is_near(const br::Tensor& actual, double expected) {
  return std::abs(actual.item<double>() - expected) < 1e-5;
}

TEST_CASE("API: arithmetic [cpu]") {
  const br::Tensor a = row({8});
  const br::Tensor b = row({2});
  CHECK(values(br::cat({-a, a + b, a + 1, 1 + a, a - b, a - 1, 1 - a})) == Values{-8, 10, 9, 9, 6, 7, -7});
  CHECK(values(br::cat({a * b, a * 3, 3 * a, a / b, a / 4, 4 / a})) == Values{16, 24, 24, 4, 2, 0.5});
  CHECK(values(br::cat({br::abs(-a), br::square(a), br::relu(-a), br::clamp(a, 0, 5)})) ==
        Values{8, 64, 0, 5});
  CHECK(values(br::cat({br::maximum(a, b), br::maximum(a, 9), br::minimum(a, b), br::minimum(a, 1)})) ==
        Values{8, 9, 2, 1});
  CHECK(values(br::cat({br::pow(b, 3), br::sqrt(a * b), br::squared_relu(b)})) == Values{8, 4, 4});
  CHECK(is_near(br::log(br::exp(b)), 2));
  CHECK(is_near(br::sin(b) / br::cos(b), std::tan(2)));
  CHECK(is_near(br::tanh(b), std::tanh(2)));
  CHECK(is_near(br::silu(b) / br::sigmoid(b), 2));
  CHECK(is_near(br::gelu(b), 1 + std::erf(std::sqrt(2))));
}

TEST_CASE("API: logic [cpu]") {
  const br::Tensor a = row({8});
  const br::Tensor b = row({2});
  CHECK(values(br::cat({a == b, a == 8, 8 == a, a != b, a != 8, 8 != a})) == Values{0, 1, 1, 1, 0, 0});
  CHECK(values(br::cat({a < b, a < 9, 9 < a, a <= b, a <= 8, 8 <= a})) == Values{0, 1, 0, 0, 1, 1});
  CHECK(values(br::cat({a > b, a > 9, 9 > a, a >= b, a >= 9, 9 >= a})) == Values{1, 0, 1, 1, 0, 1});
  const br::Tensor yes = a > b;
  const br::Tensor no = ~yes;
  CHECK(values(br::cat({no, yes & no, yes | no})) == Values{0, 0, 1});
  CHECK(values(br::cat({br::where(yes, a, b), br::where(no, a, 1), br::where(no, 1, b)})) == Values{8, 1, 2});
}

template <class Argument>
concept IsADim = requires(br::Tensor x, Argument argument) { br::max(x, argument); };
static_assert(IsADim<int> && IsADim<std::size_t> && !IsADim<bool> && !IsADim<double>);

TEST_CASE("API: reductions [cpu]") {
  const br::Tensor x = row({1, 5, 3});
  CHECK(values(br::stack({br::sum(x), br::mean(x), br::max(x), br::min(x)})) == Values{9, 3, 5, 1});
  CHECK(values(br::cat({br::sum(x, 0, true), br::mean(x, 0, true)})) == Values{9, 3});
  CHECK(values(br::stack({br::argmax(x), br::argmin(x), br::argmax(x, 0), br::argmin(x, 0)})) ==
        Values{1, 0, 1, 0});
  const br::Extremes largest = br::max(x, 0);
  const auto [least, place] = br::min(x, 0, true);
  CHECK(
      (is_near(largest.values, 5) && is_near(largest.indices, 1) && is_near(least, 1) && is_near(place, 0)));
  CHECK(values(br::cumsum(x, 0)) == Values{1, 6, 9});
}

TEST_CASE("API: indexing and matmul [cpu]") {
  const br::Tensor x = row({1, 2, 3, 4}).reshape({2, 2});
  const br::Tensor second = br::tensor({1});
  CHECK(values(br::index_select(x, 1, second)) == Values{2, 4});
  CHECK(values(br::index_add(x, 0, second, x.slice(0, 0, 1))) == Values{1, 2, 4, 6});
  CHECK(values(br::gather(x, 1, br::tensor({1, 0}, {2, 1}))) == Values{2, 3});
  CHECK(values(br::embedding(second, x)) == Values{3, 4});
  CHECK(values(br::matmul(x, x)) == Values{7, 10, 15, 22});
  CHECK(values(br::addmm(x, x, x)) == Values{8, 12, 18, 26});
}

TEST_CASE("API: layers and losses [cpu]") {
  const br::Tensor x = row({3, 3}).reshape({1, 2});
  CHECK(values(br::softmax(x, -1)) == Values{0.5, 0.5});
  CHECK(is_near(br::mean(br::log_softmax(x, -1)), -std::log(2)));
  CHECK(is_near(br::logsumexp(x, -1, true), 3 + std::log(2)));
  CHECK(is_near(br::sum(br::rms_norm(x, row({1, 2}), 0)), 3));
  CHECK(is_near(br::cross_entropy(x, br::tensor({0}), {.reduction = br::Reduction::mean}), std::log(2)));
  const br::LossOptions summed{.reduction = br::Reduction::sum};
  CHECK(is_near(br::mse_loss(x, x + 1, summed), 2));
  CHECK(values(br::mse_loss(x, x + 2, {.reduction = br::Reduction::none})) == Values{4, 4});
}

TEST_CASE("API: optimizers [cpu]") {
  const br::Tensor w = br::tensor({1.0}, {.requires_grad = true});
  br::SGD sgd({w}, br::SGDOptions{.lr = 1, .momentum = 0.9, .weight_decay = 0});
  br::AdamW adamw({w},
                  br::AdamWOptions{.lr = 1, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-12, .weight_decay = 0});
  br::sum(w * 4).backward();
  CHECK(is_near(br::clip_grad_norm({w}, 2), 4));
  sgd.step();
  adamw.step();
  CHECK(is_near(w, -2));

  br::Optimizer& optimizer = adamw;
  optimizer.set_lr(optimizer.lr() / 2);
  optimizer.step();
  CHECK(is_near(w, -2.5));
  CHECK(is_near(optimizer.clip_and_step(10), 2));
  CHECK(is_near(adamw.clip_and_step(10), 2));
  CHECK(is_near(sgd.clip_and_step(0), 2));
  CHECK(is_near(w, -5.3));
  optimizer.zero_grad();
  CHECK(!w.grad().defined());
}

}  // namespace
