#include <backreel/backreel.h>
#include <backreel/reference.h>

#include <cmath>

#include "tests/api/as_a_user.h"

namespace {

TEST_CASE("API: moe [cpu]") {
  const br::Tensor x = br::tensor(Values{2}, {1, 1});
  const br::Tensor experts = br::tensor({0, -1}, {1, 2});
  const br::Tensor weights = br::tensor(Values{0.5, 9}, {1, 2});
  const br::Tensor gate_up = br::tensor(Values{0.5, 3}, {1, 2, 1});
  const br::Tensor down = br::tensor(Values{4}, {1, 1, 1});
  CHECK(br::moe(x, experts, weights, gate_up, down).item<double>() ==
        doctest::Approx(12 / (1 + std::exp(-1))));
  CHECK(br::MoeOptions{}.activation == br::ExpertActivation::swiglu);
  CHECK(br::moe(x, experts, weights, gate_up, down, {.activation = br::ExpertActivation::geglu})
            .item<double>() == doctest::Approx(6 * std::erfc(-std::sqrt(0.5))));

  const br::Tensor up = gate_up.slice(1, 1);
  const br::MoeOptions options{.activation = br::ExpertActivation::squared_relu, .residual = x};
  CHECK(values(br::moe(x, experts, weights, up, down, options)) == Values{74});
  CHECK(values(br::reference::moe(x, experts, weights, up, down, options)) == Values{74});
  const br::reference::MoeGrads grads =
      br::reference::moe_backward(br::ones({1, 1}), x, experts, weights, up, down, options);
  CHECK((values(grads.dx) == Values{72} && values(grads.dweights) == Values{144, 0}));
  CHECK((values(grads.dgate_up) == Values{48} && values(grads.ddown) == Values{18}));
}

}  // namespace
