#include <cmath>

#include "tests/support/cpu_testing.h"

namespace backreel::testing {
namespace {

constexpr auto kSoftmax = RouterScores::softmax;
constexpr auto kSigmoid = RouterScores::sigmoid;

void with_each_weighting(const std::function<void(RouteOptions)>& body) {
  for (const RouterScores scores : {kSoftmax, kSigmoid}) {
    for (const bool normalize : {true, false}) {
      INFO("sigmoid ", scores == kSigmoid, ", normalize ", normalize);
      body({.scores = scores, .normalize = normalize});
    }
  }
}

// Small, so that both it and the scores decide the order.
Tensor any_bias(int64_t experts, Device device, DType dtype) {
  const DType bias_dtype = dtype != f64 && any_bool() ? f32 : dtype;
  return any_layout((randint(-1, 2, {experts}).to(f64) / 64).to(bias_dtype).to(device));
}

// Rounding may swap two biased scores that nearly tie, so with a bias it is the scores that must match.
void expect_best_experts(const Tensor& experts, const Tensor& expected, const Tensor& logits,
                         const RouteOptions& options) {
  if (!options.bias.defined()) return expect_same_bits(experts, expected);
  const Tensor wide = logits.detach().to(Device::cpu()).to(f64);
  const Tensor scores = options.scores == kSigmoid ? sigmoid(wide) : softmax(wide, 1);
  const Tensor biased = scores + options.bias.to(Device::cpu()).to(f64);
  CHECK_NOTHROW(assert_close(gather(biased, 1, experts.to(Device::cpu())), gather(biased, 1, expected),
                             {.rtol = 0, .atol = logits.dtype() == f64 ? 1e-14 : 5e-7}));
}

void expect_like_reference(const Tensor& values, int64_t choices, const RouteOptions& options) {
  const Tensor logits = leaf(values);
  const auto [experts, weights] = route(logits, choices, options);
  CHECK(weights.dtype() == (logits.dtype() == f64 ? f64 : f32));
  const Route expected = reference::route(logits, choices, options);
  expect_best_experts(experts, expected.experts, logits, options);
  const Tensor agrees = sum(experts.to(Device::cpu()) != expected.experts, 1, true) == 0;
  CHECK(sum(~agrees).item<int64_t>() <= 1 + (logits.size(0) / 50));
  CHECK_NOTHROW(assert_close(where(agrees, weights.detach().to(Device::cpu()), 0),
                             where(agrees, expected.weights, 0),
                             {.rtol = logits.dtype() == f64 ? 1e-12 : 1e-5, .atol = 0}));

  const Tensor dweights = any_layout(normal(weights.shape(), weights.device(), weights.dtype()));
  weights.backward(dweights);
  expect_rounded(logits.grad(), reference::route_backward(dweights, logits, experts, options));
}

DEVICE_TEST("route: each weighting, by hand") {
  // The softmax is [1, 4, 2, 3] / 10, and the sigmoids are 1/2, 4/5, 2/3 and 3/4.
  const Tensor logits = log(floats({1, 4, 2, 3}, {1, 4}, device));
  const auto expect_route = [&](const RouteOptions& options, const std::vector<double>& experts,
                                const std::vector<double>& weights) {
    const Route chosen = route(logits, 2, options);
    expect_values(chosen.experts, experts);
    expect_rounded(chosen.weights, tensor(weights, {1, 2}));
  };
  with_each_kernel(device, [&] {
    expect_route({}, {1, 3}, {4. / 7, 3. / 7});
    expect_route({.normalize = false, .scale = 2}, {1, 3}, {0.8, 0.6});
    expect_route({.scores = kSigmoid}, {1, 3}, {16. / 31, 15. / 31});
    expect_route({.scores = kSigmoid, .normalize = false}, {1, 3}, {0.8, 0.75});
    // Added to the logits, it would change nothing.
    const Tensor bias = floats({0.35, 0, 0, 0}, {4}, device);
    expect_route({.bias = bias}, {0, 1}, {0.2, 0.8});
    expect_route({.scores = kSigmoid, .bias = bias, .scale = 13}, {0, 1}, {5, 8});
  });
}

DEVICE_TEST("route: random shapes, dtypes, layouts and options match the reference") {
  for_each_seed(120, [&] {
    const int64_t tokens = any_of(std::array{0, 1, 3, 37});
    const int64_t experts = any_of(std::array{0, 1, 4, 7, 8, 32, 60, 128, 132, 256, 512, 516, 1001});
    const int64_t choices = std::min<int64_t>(experts, any_of(std::array{0, 1, 2, 3, 8, 8, 32, 33}));
    const DType dtype = any_of(kFloats);
    const RouteOptions options{.scores = any_bool() ? kSigmoid : kSoftmax,
                               .normalize = any_bool(),
                               .bias = any_bool() ? any_bias(experts, device, dtype) : Tensor{},
                               .scale = any_bool() ? 1 : -2.5};
    INFO(tokens, " by ", experts, " by ", choices, " in ", dtype);
    const Tensor logits = any_layout(normal({tokens, experts}, device, dtype));
    with_each_kernel(device, [&] { expect_like_reference(logits, choices, options); });
  });
}

// With many tokens a GPU gives each fewer lanes.
DEVICE_TEST("route: many tokens, or very many experts") {
  for (const auto [tokens, experts, choices] : {std::array{1031, 128, 8}, {8201, 16, 1}, {2, 70001, 3}}) {
    for (const DType dtype : {bf16, f32}) {
      INFO(tokens, " by ", experts, " in ", dtype);
      const Tensor logits = normal({tokens, experts}, device, dtype);
      expect_like_reference(logits, choices, {.normalize = dtype == bf16});
      expect_like_reference(logits, choices, {.scores = kSigmoid, .bias = any_bias(experts, device, dtype)});
    }
  }
}

DEVICE_TEST("route: without a bias it chooses as topk does, whatever the bits") {
  const Tensor special = tensor({0.0, -0.0, kInf, -kInf, kNan, -kNan, 1.0, 200.0, 300.0});
  for (const DType dtype : kFloats) {
    for (const int64_t experts : {8, 31, 32, 500}) {
      const Tensor ties = embedding(randint(0, 9, {9, experts}), special.unsqueeze(1)).squeeze(2).to(dtype);
      const Tensor logits = cat({any_bits({9, experts}, dtype), ties}).to(device);
      const int64_t choices = std::min<int64_t>(experts, 32);
      const Tensor expected = topk(logits, choices).indices;
      with_each_kernel(device, [&] {
        with_each_weighting([&](const RouteOptions& options) {
          expect_same_bits(route(logits, choices, options).experts, expected);
        });
      });
    }
  }
}

DEVICE_TEST("route: a masked expert ranks last whatever its bias, and has no weight or gradient") {
  const Tensor values = floats({-kInf, 0, -kInf, 0, -kInf, -kInf, -kInf, -kInf}, {2, 4}, device, bf16);
  with_each_kernel(device, [&] {
    with_each_weighting([&](RouteOptions options) {
      for (const Tensor& bias : {Tensor{}, floats({9, -9, 9, -9}, {4}, device)}) {
        options.bias = bias;
        const Tensor logits = leaf(values);
        const auto [experts, weights] = route(logits, 3, options);
        expect_values(experts, {1, 3, 0, 0, 1, 2});
        expect_values(weights, {0.5, 0.5, 0, 0, 0, 0});
        weights.backward(floats({8, -8, 5, 1, 2, 3}, {2, 3}, device));
        const double slope = options.scores == kSigmoid ? 2 : 4;
        expect_values(logits.grad(), {0, slope, 0, -slope, 0, 0, 0, 0});
      }
    });
  });
}

DEVICE_TEST("route: scores that overflow or underflow still give weights, and NaN stays in its token") {
  const Tensor offsets = floats({0, 2, -1, 1}, {1, 4}, device);
  const Tensor logits = cat({offsets - 1000, offsets + 1000, offsets * kNan});
  const double first = 1 / (1 + std::exp(-1.0));
  with_each_kernel(device, [&] {
    expect_rounded(route(logits, 2).weights,
                   tensor({first, 1 - first, first, 1 - first, kNan, kNan}, {3, 2}));
    expect_rounded(route(logits, 2, {.scores = kSigmoid}).weights,
                   tensor({first, 1 - first, 0.5, 0.5, kNan, kNan}, {3, 2}));
    expect_like_reference(logits.slice(0, 0, 2), 2, {.scores = kSigmoid});
  });
}

DEVICE_TEST("route: the gradient keeps its digits where a weight rounds to 1") {
  const Tensor values = floats({-30, 0, -20, -25}, {1, 4}, device);
  const Tensor dweights = floats({3, 1}, {1, 2}, device);
  with_each_weighting([&](const RouteOptions& options) {
    const Tensor logits = leaf(values);
    const auto [experts, weights] = route(logits, 2, options);
    weights.backward(dweights);
    CHECK_NOTHROW(assert_close(logits.grad(), reference::route_backward(dweights, logits, experts, options),
                               {.rtol = 1e-5, .atol = 0}));
  });
}

DEVICE_TEST("route and load_balancing_loss: gradients match finite differences, and none reaches the bias") {
  const Tensor logits = normal({3, 8}, device, f64);
  const Tensor bias = leaf(normal({8}, device, f64));
  const Tensor padded = integers({7, 2, -1, -1, 2, -1}, device).reshape({3, 2});
  with_each_weighting([&](RouteOptions options) {
    options.scale = 1.5;
    expect_right_gradients([&](const Tensors& in) { return route(in[0], 3, options).weights; }, {logits});
    expect_right_gradients(
        [&](const Tensors& in) { return load_balancing_loss(in[0], in[1], options.scores); },
        {logits, padded});
    options.bias = bias;
    CHECK(!route(logits, 3, options).weights.requires_grad());
    const Tensor total = sum(square(route(leaf(logits), 3, options).weights));
    bias.detach().copy_(-bias.detach());  // Backward does not read it.
    total.backward();
    CHECK(!bias.grad().defined());
  });
}

// The experts, the weights, the loss and the gradient.
Tensors router_step(const Tensor& values, const RouteOptions& options) {
  const Tensor logits = leaf(values);
  const auto [experts, weights] = route(logits, 3, options);
  const Tensor loss = load_balancing_loss(logits, experts, options.scores);
  (sum(square(weights)) + loss).backward();
  return {experts, weights.detach(), loss.detach(), logits.grad()};
}

void expect_same_steps(const Tensors& actual, const Tensors& expected) {
  for (size_t i = 0; i < expected.size(); ++i) expect_same_bits(actual[i], expected[i]);
}

CPU_TEST("route and load_balancing_loss: the same bits at any number of threads and any vector level") {
  const Tensor logits = normal({401, 43}, device);
  with_each_weighting([&](const RouteOptions& options) {
    const Tensors expected = router_step(logits, options);
    const auto again = [&] { expect_same_steps(router_step(logits, options), expected); };
    with_each_thread_count(again);
    with_each_vector_level(again);
  });
}

DEVICE_TEST("route and load_balancing_loss: inside capture and checkpoint") {
  const MultiFunction step = [](const Tensors& in) {
    return router_step(in[0], {.scores = kSigmoid, .bias = in[1]});
  };
  const MultiFunction captured = capture(device, step);
  for (int replay = 0; replay < 2; ++replay) {
    const Tensors inputs{normal({9, 16}, device, bf16), normal({16}, device)};
    expect_same_steps(captured(inputs), step(inputs));
  }

  const Tensor logits = leaf(normal({9, 16}, device));
  RouteOptions options;
  const Function both = [&](const Tensors& in) {
    const auto [experts, weights] = route(in[0], 3, options);
    return sum(square(weights)) + load_balancing_loss(in[0], experts);
  };
  checkpoint(both, {logits}).backward();
  expect_same_bits(logits.grad(), router_step(logits, options).back());
  for (const RouteOptions& other : {RouteOptions{.scores = kSigmoid},
                                    {.normalize = false},
                                    {.scale = 2},
                                    {.bias = normal({16}, device)}}) {
    options = {};
    const Tensor loss = checkpoint(both, {logits});
    options = other;
    EXPECT_ERROR(loss.backward(), "checkpoint: the function must do the same");
  }
}

DEVICE_TEST("load_balancing_loss: by hand, with dropped slots and padding") {
  // The probabilities are [1, 3] / 4 and [1, 1] / 2, or for sigmoids [2, 3] / 5 and [1, 1] / 2.
  const Tensor logits = leaf(log(floats({1, 3, kNan, kInf, 1, 1}, {3, 2}, device)));
  const Tensor experts = integers({1, 0, -1, -1, -1, 1}, device).reshape({3, 2});
  const Tensor loss = load_balancing_loss(logits, experts);
  expect_rounded(loss, scalar(2 * ((0.375 / 3) + (0.625 * 2 / 3))));
  expect_rounded(load_balancing_loss(logits, experts, kSigmoid), scalar(2 * ((0.45 / 3) + (0.55 * 2 / 3))));
  loss.backward();
  expect_rounded(logits.grad(), tensor({-1. / 16, 1. / 16, 0., 0., -1. / 12, 1. / 12}, {3, 2}));

  expect_values(load_balancing_loss(logits, zeros_like(experts) - 1), {0});
  const Tensor even = arange(12).reshape({6, 2});
  expect_rounded(load_balancing_loss(normal({6, 12}, device) - 1000, even, kSigmoid), scalar(1));
}

DEVICE_TEST("load_balancing_loss: random shapes, dtypes and layouts match the reference") {
  for_each_seed(60, [&] {
    const int64_t tokens = any_of(std::array{0, 1, 5, 300});
    const int64_t count = any_of(std::array{0, 1, 3, 8, 128, 600});
    const DType dtype = any_of(kFloats);
    const RouterScores scores = any_bool() ? kSigmoid : kSoftmax;
    INFO(tokens, " by ", count, " in ", dtype);
    const Tensor values = normal({tokens, count}, device, dtype);
    const Tensor logits = leaf(any_layout(where(values < -1, -kInf, values)));
    const Tensor drawn = maximum(randint(-count - 1, count, {tokens, any_between(0, 3)}), -1);
    const Tensor loss = load_balancing_loss(logits, any_index_form(drawn, device), scores);
    CHECK(loss.dtype() == (dtype == f64 ? f64 : f32));
    expect_rounded(loss, reference::load_balancing_loss(logits, drawn, scores));
    // It undoes the mean, so that the gradient stands well above the tolerance.
    const Tensor dloss = full({}, static_cast<double>(tokens), loss.options());
    loss.backward(dloss);
    expect_rounded(logits.grad(), reference::load_balancing_loss_backward(dloss, logits, drawn, scores));
  });
}

DEVICE_TEST("route and load_balancing_loss: bad arguments are refused") {
  const Tensor logits = normal({2, 4}, device);
  EXPECT_ERROR(route(logits.to(i32), 1), "route: logits must be");
  EXPECT_ERROR(route(logits.unsqueeze(0), 1), "route: logits must be [tokens, experts]");
  EXPECT_ERROR(route(logits, 5), "route: choices must be from 0 to 4 for logits f32[2,4]");
  EXPECT_ERROR(route(logits, -1), "but is -1");
  EXPECT_ERROR(route(logits, 1, {.bias = normal({1, 4}, device)}), "route: the bias must be [4]");
  EXPECT_ERROR(route(logits, 1, {.bias = normal({4}, device, f64)}), "the bias");
  EXPECT_ERROR(route(logits, 1, {.scale = kNan}), "route: scale must be finite");

  EXPECT_ERROR(load_balancing_loss(logits, integers({0, 1}, device)),
               "load_balancing_loss: experts must be [2, choices] for logits f32[2,4]");
  EXPECT_ERROR(load_balancing_loss(logits, logits), "load_balancing_loss: experts must be i32 or i64");
  for (const int64_t bad : {-2, 4}) {
    EXPECT_FAULT(load_balancing_loss(logits, integers({0, bad}, device).unsqueeze(1)),
                 "load_balancing_loss: an expert is " + printed(bad) + ", but must be from -1 to 3");
  }
}

}  // namespace
}  // namespace backreel::testing
