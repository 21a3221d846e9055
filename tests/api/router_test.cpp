#include <backreel/backreel.h>
#include <backreel/reference.h>

#include "tests/api/as_a_user.h"

namespace {

TEST_CASE("API: the router and its loss [cpu]") {
  const br::Tensor logits = br::tensor({0.0F, -5.0F, 0.0F, 0.0F}, {1, 4});
  const br::Route plain = br::route(logits, 2);
  CHECK(values(plain.experts) == Values{0, 2});
  CHECK(values(plain.weights) == Values{0.5, 0.5});

  const br::RouteOptions options{.scores = br::RouterScores::sigmoid,
                                 .normalize = false,
                                 .bias = br::tensor({0.0F, 0.0F, 0.0F, 0.25F}),
                                 .scale = 4};
  const auto [experts, weights] = br::route(logits, 2, options);
  CHECK(values(experts) == Values{3, 0});
  CHECK(values(weights) == Values{2, 2});
  CHECK(values(br::reference::route(logits, 2, options).experts) == Values{3, 0});
  br::assert_close(br::reference::route_backward(br::ones({1, 2}), logits, experts, options),
                   br::tensor({1.0, 0.0, 0.0, 1.0}, {1, 4}));

  const br::Tensor level = br::zeros({1, 4});
  CHECK(br::load_balancing_loss(level, experts).item<double>() == 1);
  CHECK(br::reference::load_balancing_loss(level, experts, br::RouterScores::softmax).item<double>() == 1);
  CHECK(values(br::reference::load_balancing_loss_backward(br::ones({}), level, experts)) ==
        Values{0.25, -0.25, -0.25, 0.25});
}

}  // namespace
