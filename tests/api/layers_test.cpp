#include <backreel/backreel.h>
#include <backreel/reference.h>

#include <numbers>

#include "tests/api/as_a_user.h"

namespace {

bool is_near(const br::Tensor& actual, const Values& expected) {
  return br::max(br::abs(actual.to(br::f64).reshape({-1}) - br::tensor(expected).to(br::f64)))
             .item<double>() < 1e-5;
}

TEST_CASE("API: rope [cpu]") {
  const br::Tensor x = br::tensor({1.0, 2.0, 3.0, 4.0}, {1, 1, 1, 4});
  const br::Tensor positions = br::tensor({1});
  const br::RopeOptions options{
      .theta = 500000, .interleaved = true, .frequencies = br::tensor({std::numbers::pi / 2})};
  CHECK(values(br::rope(x, positions - 1)) == values(x));
  CHECK(is_near(br::rope(x, positions, options), {-2, 1, 3, 4}));
  CHECK(is_near(br::reference::rope(x, positions, options), {-2, 1, 3, 4}));
  const br::reference::RopeGrads grads = br::reference::rope_backward(x, x, positions, options);
  CHECK((is_near(grads.dx, {2, -1, 3, 4}) && is_near(grads.dfrequencies, {-5})));
}

TEST_CASE("API: layer_norm and group_norm [cpu]") {
  const br::Tensor x = br::tensor({1.0, 3.0});
  const br::Tensor gain = br::tensor({2.0, 4.0});
  for (const br::Tensor& y :
       {br::layer_norm(x, gain, x, 0), br::group_norm(x, 1, gain, x, 0),
        br::reference::layer_norm(x, gain, x, 0), br::reference::group_norm(x, 1, gain, x, 0)}) {
    CHECK(values(y) == Values{-1, 7});
  }
  for (const br::reference::NormGrads& grads : {br::reference::layer_norm_backward(x, x, gain, 0),
                                                br::reference::group_norm_backward(x, x, 1, gain, 0)}) {
    CHECK(values(br::cat({grads.dx, grads.dgain, grads.dbias})) == Values{0, 0, -1, 3, 1, 3});
  }
}

TEST_CASE("API: parameter groups [cpu]") {
  const br::Tensor w = br::tensor({4.0}, {.requires_grad = true});
  const br::Tensor gain = br::tensor({4.0}, {.requires_grad = true});
  const br::ParameterGroup<br::SGDOptions> decayed{.parameters = {w},
                                                   .options = {.lr = 1, .weight_decay = 0.5}};
  br::SGD sgd({decayed, {{gain}, {.lr = 2}}});
  br::sum(w + gain).backward();
  sgd.step();
  CHECK(values(br::cat({w, gain})) == Values{1, 2});

  br::AdamW adamw({{{w}, {.lr = 1}}, {{gain}, {.lr = 2, .weight_decay = 0}}});
  for (std::size_t group = 0; group < adamw.group_count(); ++group) {
    adamw.set_group_lr(group, adamw.group_lr(group) / 2);
  }
  CHECK((adamw.group_lr(0) == 0.5 && adamw.group_lr(1) == 1));
}

}  // namespace
