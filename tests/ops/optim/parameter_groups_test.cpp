#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

Tensors copies_of(const Tensors& tensors) {
  Tensors copies;
  for (const Tensor& one : tensors) copies.push_back(leaf(one.detach().clone()));
  return copies;
}

void add_gradients(const Tensors& parameters) {
  for (const Tensor& parameter : parameters) sum(sin(parameter)).backward();
}

void train(const Tensors& parameters, const std::vector<Optimizer*>& optimizers) {
  add_gradients(parameters);
  for (Optimizer* optimizer : optimizers) {
    optimizer->step();
    optimizer->zero_grad();
  }
}

template <class Kind, class Hyperparameters>
void expect_like_separate_optimizers(Device device, const Hyperparameters& first,
                                     const Hyperparameters& last) {
  const Tensors together{leaf(normal({5000}, device, bf16)), leaf(normal({3}, device)),
                         leaf(normal({2, 7}, device).transpose(0, 1))};
  const Tensors apart = copies_of(together);
  Kind grouped({{{together[0], together[1]}, first}, {}, {{together[2]}, last}});
  Kind head({apart[0], apart[1]}, first);
  Kind tail({apart[2]}, last);
  const Function captured = capture(device, Function([&](const Tensors& /*inputs*/) {
                                      train(together, {&grouped});
                                      return Tensor{};
                                    }));
  for (int step = 0; step < 6; ++step) {
    step == 0 ? train(together, {&grouped}) : static_cast<void>(captured({}));
    train(apart, {&head, &tail});
    Kind& slowed = step % 2 == 0 ? head : tail;
    slowed.set_lr(slowed.lr() / 2);
    const size_t group = step % 2 == 0 ? 0 : 2;
    grouped.set_group_lr(group, grouped.group_lr(group) / 2);
    for (size_t i = 0; i < together.size(); ++i) expect_same_bits(together[i], apart[i]);
  }
}

DEVICE_TEST("parameter groups: step as separate optimizers would, eagerly and in replays") {
  expect_like_separate_optimizers<SGD>(device, SGDOptions{.lr = 0.5, .weight_decay = 0.1},
                                       SGDOptions{.lr = 0.1, .momentum = 0.9});
  expect_like_separate_optimizers<AdamW>(
      device, AdamWOptions{.lr = 0.1, .weight_decay = 0.5},
      AdamWOptions{.lr = 0.3, .beta1 = 0.5, .beta2 = 0.8, .eps = 0.1, .weight_decay = 0});
}

DEVICE_TEST("parameter groups: a bad gradient in one stops them all") {
  const Tensor a = leaf(ones({2}, {.device = device}));
  const Tensor b = leaf(ones({2}, {.device = device}));
  SGD optimizer({{{a}, {.lr = 1, .momentum = 0.5}}, {{b}, {.lr = 2}}});
  sum(a + (b * kNan)).backward();
  EXPECT_FAULT(optimizer.step(), "SGD: the gradient of parameter 1 is infinite, NaN");
  optimizer.zero_grad();
  sum(a + b).backward();
  optimizer.step();
  expect_values(cat({a, b}), {0, 0, -1, -1});
}

CPU_TEST("parameter groups: lr and set_lr serve groups that share a rate, and refuse others") {
  const Tensor a = leaf(ones({2}));
  const Tensor b = leaf(ones({2}));
  AdamW optimizer({{}, {{a}, {.lr = 0.5}}, {{b}, {.lr = 0.5, .weight_decay = 0}}});
  CHECK((optimizer.group_count() == 3 && optimizer.lr() == 0.5));
  optimizer.set_lr(0.25);
  for (size_t group = 0; group < 3; ++group) CHECK(optimizer.group_lr(group) == 0.25);
  optimizer.set_group_lr(2, 1);
  EXPECT_ERROR(optimizer.lr(),
               "AdamW: there is no one learning rate, since group 1 has 0.25 and group 2 has 1");
  EXPECT_ERROR(optimizer.set_lr(2), "Use group_lr and set_group_lr");
  CHECK((optimizer.group_lr(1) == 0.25 && optimizer.group_lr(2) == 1));
}

CPU_TEST("parameter groups: each way to write the braces has one meaning") {
  const Tensor a = leaf(ones({2}));
  const Tensor b = leaf(ones({2}));
  const Tensors first{a};
  const Tensors second{b};
  const AdamWOptions fast{.lr = 1};
  for (const AdamW& one :
       {AdamW({a}), AdamW({a, b}), AdamW({first}), AdamW({a}, {.lr = 1}), AdamW{{a, b}, {}},
        AdamW({{{a}, {.lr = 1}}}), AdamW({{{a, b}, fast}}), AdamW({{first, fast}})}) {
    CHECK(one.group_count() == 1);
  }
  for (const AdamW& two :
       {AdamW({{first}, {second}}), AdamW({{first, {}}, {second, fast}}), AdamW({{{a}}, {{b}, {.lr = 1}}}),
        AdamW({{.parameters = {a}}, {.parameters = {b}, .options = {.lr = 1}}})}) {
    CHECK(two.group_count() == 2);
  }
  EXPECT_ERROR(AdamW({}), "AdamW: there must be a parameter");
  EXPECT_ERROR(SGD({}), "SGD: there must be a parameter");
}

CPU_TEST("parameter groups: bad arguments are refused") {
  const Tensor a = leaf(ones({2}));
  const Tensor b = leaf(ones({2}));
  EXPECT_ERROR(SGD({{{a, b}, {.lr = 1}}, {{a}, {.lr = 2}}}), "parameter 2 (f32[2] cpu) repeats parameter 0");
  EXPECT_ERROR(SGD({{{a}, {.lr = 1}}, {{leaf(a)}, {.lr = 2}}}), "shares memory with parameter 0");
  EXPECT_ERROR(SGD({{{a}, {.lr = 1}}, {{b}, {.lr = -1}}}), "SGD: lr must be finite and 0 or more");
  EXPECT_ERROR(AdamW({{{a}, {.lr = 1}}, {{b}, {.beta1 = 1}}}), "AdamW: beta1 must be in [0, 1)");
  EXPECT_ERROR(SGD(std::vector<ParameterGroup<SGDOptions>>(2)), "SGD: there must be a parameter");
  SGD optimizer({a});
  EXPECT_ERROR(optimizer.group_lr(1), "SGD: the group must be from 0 to 0, but is 1");
  EXPECT_ERROR(optimizer.set_group_lr(1, 0.5), "SGD: the group must be from 0 to 0, but is 1");
  EXPECT_ERROR(optimizer.set_group_lr(0, kNan), "SGD: lr must be finite and 0 or more");
  const Function setting = [&](const Tensors& /*inputs*/) {
    optimizer.set_group_lr(0, 1);
    return Tensor{};
  };
  EXPECT_ERROR(capture(device, setting)({}), "set_group_lr: inside a captured function");
}

DEVICE_TEST("parameter groups: a run resumes to the same bits, in other groups or in separate optimizers") {
  const TemporaryFile file;
  const auto state_of = [](const Tensors& p, const std::vector<Optimizer*>& optimizers) {
    return TrainingState{{{"a", p[0]}, {"b", p[1]}, {"c", p[2]}}, optimizers};
  };
  const Tensors whole{leaf(normal({4}, device, bf16)), leaf(normal({3}, device)), leaf(normal({2}, device))};
  SGD first({{{whole[0], whole[1]}, {.lr = 0.5, .momentum = 0.9}}, {{whole[2]}, {.weight_decay = 0.1}}});
  train(whole, {&first});
  first.set_group_lr(1, 0.25);
  save_checkpoint(file.path(), state_of(whole, {&first}));
  train(whole, {&first});

  const Tensors p = copies_of(whole);
  SGD regrouped({{{p[2]}, {.weight_decay = 0.1}}, {{p[1]}, {.momentum = 0.9}}, {{p[0]}, {.momentum = 0.9}}});
  SGD heavy({p[0], p[1]}, {.momentum = 0.9});
  SGD decayed({p[2]}, {.weight_decay = 0.1});
  for (const std::vector<Optimizer*>& optimizers :
       {std::vector<Optimizer*>{&regrouped}, {&heavy, &decayed}}) {
    TrainingState state = state_of(p, optimizers);
    load_checkpoint(file.path(), state);
    train(p, optimizers);
    for (size_t i = 0; i < p.size(); ++i) expect_same_bits(p[i], whole[i]);
  }
}

DEVICE_TEST("parameter groups: a load refuses other options, and two rates for one group, unless asked") {
  const Tensor a = leaf(ones({1}, {.device = device}));
  const Tensor b = leaf(ones({1}, {.device = device}));
  const TemporaryFile file;
  AdamW first({{{a}, {.lr = 0.5}}, {{b}, {.lr = 0.25, .weight_decay = 0}}});
  save_checkpoint(file.path(), {{{"a", a}, {"b", b}}, {&first}});
  a.detach().zero_();

  AdamW merged({a, b}, {.lr = 2});
  TrainingState state{{{"a", a}, {"b", b}}, {&merged}};
  EXPECT_ERROR(load_checkpoint(file.path(), state), "weight_decay of 'b' is 0 in the file and 0.01 here");
  EXPECT_ERROR(load_checkpoint(file.path(), state, {{"weight_decay"}}),
               "'a' and 'b' are in one group here, but have the rates 0.5 and 0.25 in the file");
  expect_values(a, {0});
  load_checkpoint(file.path(), state, {{"weight_decay", "lr"}});
  expect_values(a, {1});
  CHECK(merged.lr() == 2);
}

}  // namespace
}  // namespace backreel::testing
