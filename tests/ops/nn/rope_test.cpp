#include <cmath>
#include <numbers>

#include "tests/support/cpu_testing.h"

namespace backreel::testing {
namespace {

void expect_like_reference(const Tensor& values, const Tensor& positions, const RopeOptions& options) {
  INFO(values.dtype(), values.shape(), options.interleaved ? ", interleaved" : "");
  const Tensor x = leaf(values);
  const Tensor y = rope(x, positions, options);
  CHECK(y.dtype() == x.dtype());
  expect_rounded(y, reference::rope(x, positions, options));
  const Tensor dy = any_layout(normal(x.shape(), x.device(), x.dtype()));
  y.backward(dy);
  expect_rounded(x.grad(), reference::rope_backward(dy, x, positions, options).dx);
}

DEVICE_TEST("rope: quarter turns, worked by hand") {
  const Tensor x = floats({1, 2, 3, 4, 5}, {1, 1, 1, 5}, device).expand({1, 3, 1, 5});
  const Tensor positions = integers({0, 1, -1}, device);
  const Tensor frequencies = tensor({std::numbers::pi / 2, std::numbers::pi});
  const auto rows = [](const std::vector<double>& values) { return tensor(values, {1, 3, 1, 5}); };
  for (const auto& rotate : {rope, reference::rope}) {
    expect_rounded(rotate(x, positions, {.frequencies = frequencies}),
                   rows({1, 2, 3, 4, 5, -3, -2, 1, -4, 5, 3, -2, -1, -4, 5}));
    expect_rounded(rotate(x, positions, {.interleaved = true, .frequencies = frequencies}),
                   rows({1, 2, 3, 4, 5, -2, 1, -3, -4, 5, 2, -1, -3, -4, 5}));
    expect_rounded(rotate(floats({1, 1, 0, 0}, {1, 1, 1, 4}, device), tensor({3}), {.theta = 100}),
                   tensor({std::cos(3), std::cos(0.3), std::sin(3), std::sin(0.3)}, {1, 1, 1, 4}));
  }
}

DEVICE_TEST("rope: as the reference, for random shapes, layouts and options") {
  for_each_seed(60, [&] {
    const int64_t width = any_bool() ? any_between(0, 19) : 16 * any_between(1, 3);
    const Shape shape{any_between(0, 3), any_between(0, 5), any_between(0, 3), width};
    RopeOptions options{.theta = any_of(std::array{0.5, 100.0, 1e6}), .interleaved = any_bool()};
    if (width % 2 == 1 || any_bool()) {
      const int64_t pairs = any_bool() ? any_between(0, width / 2) : width / 32 * 8;
      options.frequencies = any_layout(normal({pairs}, any_bool() ? device : Device::cpu(), any_of(kFloats)));
    }
    const Tensor positions = randint(-50, 50, any_bool() ? Shape{shape[1]} : Shape{shape[0], shape[1]});
    expect_like_reference(any_layout(normal(shape, device, any_of(kFloats))),
                          any_index_form(positions, device), options);
  });
}

DEVICE_TEST("rope: across tiles of tokens, chunks of pairs and rounds of heads") {
  for (const auto& [shape, pairs] : {std::pair<Shape, int64_t>{{2, 37, 3, 64}, 32},
                                     {{3, 350, 1, 2}, 1},
                                     {{1, 2, 70, 128}, 48},
                                     {{1, 15, 1, 160}, 80},
                                     {{2, 3, 2, 1056}, 520},
                                     {{1, 5, 1, 601}, 299}}) {
    for (const DType dtype : {bf16, f32}) {
      expect_like_reference(normal(shape, device, dtype), randint(-999, 999, {shape[0], shape[1]}),
                            {.interleaved = any_bool(), .frequencies = normal({pairs}, device)});
    }
  }
}

DEVICE_TEST("rope: angles keep their digits at far positions") {
  const Tensor positions = integers({1'000'000, -1'000'003, 16'777'217, 100'000'001}, device);
  const Tensor unit = cat({ones({1, 4, 1, 64}), zeros({1, 4, 1, 64})}, 3).to(device);
  for (const RopeOptions& options : {RopeOptions{}, {.theta = 5e5}, {.frequencies = rand({64})}}) {
    const Tensor expected = reference::rope(unit, positions, options);
    assert_close(rope(unit, positions, options), expected, {.rtol = 0, .atol = 3e-7});
    assert_close(rope(unit.to(f64), positions, options), expected, {.rtol = 0, .atol = 1e-7});
    for (const DType dtype : {f16, bf16}) expect_rounded(rope(unit.to(dtype), positions, options), expected);
  }
}

DEVICE_TEST("rope: position 0 changes nothing, and unrotated features may hold anything") {
  for (const DType dtype : kFloats) {
    const Tensor x = normal({1, 2, 2, 16}, device, dtype);
    expect_same_bits(rope(x, tensor({0, 0})), x);
    const Tensor rest = any_bits(x.shape(), dtype).to(device);
    const Tensor y = rope(cat({x, rest}, 3), tensor({5, 6}), {.frequencies = rand({8})});
    expect_same_bits(y.slice(3, 16), rest);
  }
}

DEVICE_TEST("rope: reads a view of a fused projection in place, and saves none of it") {
  const Tensor fused = leaf(normal({2, 40, 5, 64}, device));
  const Tensor positions = arange(40, {.device = device});
  const auto bytes = static_cast<size_t>(fused.numel()) * sizeof(float);
  Tensor projected = fused * 2;
  const Tensor expected = rope(projected.detach().slice(2, 1).contiguous(), positions);
  const size_t before = memory_stats(device).live_bytes;
  reset_peak_memory(device);
  const Tensor y = rope(projected.slice(2, 1), positions);
  CHECK(memory_stats(device).peak_bytes - before < bytes);
  projected = Tensor{};
  CHECK(memory_stats(device).live_bytes < before);
  expect_same_bits(y, expected);
}

DEVICE_TEST("rope: the gradients of x and of tracked frequencies") {
  for (const bool interleaved : {false, true}) {
    const Tensor positions = randint(-4, 4, interleaved ? Shape{3} : Shape{2, 3});
    const auto rotate = [&](const Tensors& in) {
      return rope(in[0], positions, {.interleaved = interleaved, .frequencies = in[1]});
    };
    expect_right_gradients(rotate, {normal({2, 3, 2, 5}, device), normal({2}, device)});

    const Tensor x = normal({2, 3, 2, 7}, device, bf16);
    const Tensor frequencies = leaf(normal({3}, device));
    const Tensor dy = normal(x.shape(), device, bf16);
    rotate({x, frequencies}).backward(dy);
    const RopeOptions options{.interleaved = interleaved, .frequencies = frequencies};
    expect_rounded(frequencies.grad(), reference::rope_backward(dy, x, positions, options).dfrequencies);
  }
}

DEVICE_TEST("rope: inside capture and checkpoint") {
  const Tensor x = leaf(normal({1, 2, 2, 16}, device));
  const RopeOptions scaled{.frequencies = rand({8})};
  const Function twice = [&](const Tensors& in) { return rope(rope(in[0], in[1]), in[1], scaled); };
  const Function captured = capture(device, twice);
  for (const int64_t first : {3, 70}) {
    const Tensors inputs{x.detach(), integers({first, first + 1}, device)};
    expect_same_bits(captured(inputs), twice(inputs));
  }

  RopeOptions options;
  const Tensor positions = integers({0, 0}, device);
  const Function rotate = [&](const Tensors& in) { return square(rope(in[0], positions, options)); };
  sum(checkpoint(rotate, {x})).backward();
  expect_exact(x.grad(), x * 2);
  const Tensor loss = sum(checkpoint(rotate, {x}));
  options.theta = 5;
  EXPECT_ERROR(loss.backward(), "checkpoint: the function must do the same");
}

CPU_TEST("rope: the same bits at any number of threads and at any vector level") {
  const Tensor positions = randint(-99999, 99999, {170});
  for (const DType dtype : {f32, bf16, f16}) {
    const Tensor x = normal({1, 170, 3, 70}, device, dtype);
    const auto both = [&] { return rope(rope(x, positions), positions, {.interleaved = true}); };
    const Tensor expected = both();
    with_each_thread_count([&] { expect_same_bits(both(), expected); });
    with_each_vector_level([&] { expect_same_bits(both(), expected); });
  }
}

DEVICE_TEST("rope: bad arguments are refused") {
  const Tensor x = normal({2, 3, 1, 4}, device);
  const Tensor positions = arange(3);
  EXPECT_ERROR(rope(x.select(0, 0), positions), "[B, T, H, D]");
  EXPECT_ERROR(rope(x.to(i32), positions), "rope: x must be f16, bf16, f32 or f64");
  EXPECT_ERROR(rope(x, {}), "rope: positions");
  EXPECT_ERROR(rope(x, arange(2)), "rope: positions must be [T] or [B, T]");
  EXPECT_ERROR(rope(x, positions.to(f32)), "rope: positions must be i32 or i64");
  EXPECT_ERROR(rope(x.slice(3, 1), positions), "rope: D must be even unless frequencies are given");
  for (const double theta : {0.0, -1.0, kInf, kNan}) {
    EXPECT_ERROR(rope(x, positions, {.theta = theta}), "rope: theta must be positive and finite");
  }
  EXPECT_ERROR(rope(x, positions, {.frequencies = ones({3})}),
               "rope: frequencies must be [n], with n at most");
  EXPECT_ERROR(rope(x, positions, {.frequencies = arange(2)}), "rope: frequencies must be f16");
}

GPU_TEST("rope: more than 2^31 elements [slow]") {
  constexpr int64_t kTokens = (int64_t{1} << 22) + 100;
  const Tensor x = normal({1, kTokens, 4, 128}, device, bf16);
  const Tensor positions = arange(kTokens, {.device = device});
  const Tensor y = rope(x, positions);
  expect_rounded(y.slice(1, -50), reference::rope(x.slice(1, -50), positions.slice(0, -50)));
}

}  // namespace
}  // namespace backreel::testing
