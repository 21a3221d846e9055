#include <backreel/backreel.h>
#include <backreel/reference.h>

#include <cmath>

#include "tests/api/as_a_user.h"

namespace {

TEST_CASE("API: linear [cpu]") {
  const br::Tensor x = br::tensor(Values{1, 2}, {1, 2});
  const br::Tensor weight = br::tensor(Values{3, 4}, {1, 2});
  const br::Tensor bias = br::tensor(Values{100});
  CHECK(values(br::linear(x, weight)) == Values{11});
  CHECK(values(br::linear(x, weight, bias)) == Values{111});
  CHECK(values(br::reference::linear(x, weight, bias)) == Values{111});
  const br::reference::LinearGrads grads = br::reference::linear_backward(br::full({1, 1}, 2), x, weight);
  CHECK((values(grads.dx) == Values{6, 8} && values(grads.dweight) == Values{2, 4}));
  CHECK(values(grads.dbias) == Values{2});
}

TEST_CASE("API: linear_cross_entropy [cpu]") {
  const br::Tensor x = br::tensor(Values{1, 1, 1, 1}, {2, 2});
  const br::Tensor weight = br::tensor(Values{2, 0, 0, 2}, {2, 2});
  const br::Tensor targets = br::tensor({0, 0});
  const br::LossOptions total{.reduction = br::Reduction::sum};
  CHECK(br::linear_cross_entropy(x, weight, targets).item<double>() == doctest::Approx(std::log(2)));
  for (const br::Tensor& loss : {br::linear_cross_entropy(x, weight, targets, total),
                                 br::reference::linear_cross_entropy(x, weight, targets, total)}) {
    CHECK(loss.item<double>() == doctest::Approx(std::log(4)));
  }
  const br::reference::LinearGrads grads =
      br::reference::linear_cross_entropy_backward(br::ones({}), x, weight, targets, total);
  CHECK((values(grads.dx) == Values{-1, 1, -1, 1} && values(grads.dweight) == Values{-1, -1, 1, 1}));
}

}  // namespace
