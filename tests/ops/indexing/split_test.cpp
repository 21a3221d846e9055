#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("split and unbind: worked by hand") {
  const Tensor x = arange(10, {.device = device}).reshape({2, 5});
  const Tensors pairs = split(x, 2, -1);
  REQUIRE(pairs.size() == 3);
  expect_values(pairs[1], {2, 3, 7, 8});
  expect_values(pairs[2], {4, 9});
  const Tensors listed = split(x, {1, 0, 4}, 1);
  REQUIRE(listed.size() == 3);
  CHECK(listed[1].shape() == Shape{2, 0});
  expect_values(listed[2], {1, 2, 3, 4, 6, 7, 8, 9});
  const Tensors rows = unbind(x);
  REQUIRE(rows.size() == 2);
  expect_exact(rows[1], arange(5, 10));
  CHECK(rows[1].raw_data() == x.select(0, 1).raw_data());

  CHECK(split(x, INT64_MAX).size() == 1);
  CHECK(split(x.slice(0, 0, 0), 3).size() == 1);
  CHECK(unbind(x.slice(0, 0, 0)).empty());
}

DEVICE_TEST("split and unbind: as slices, whichever parts are used") {
  for_each_seed(60, [&] {
    const Tensor x = any_layout(normal(any_shape(1, 3, 1, 4), device, any_of(kFloats)));
    const auto dim = static_cast<int>(any_between(-x.dim(), x.dim() - 1));
    const bool unbinds = any_bool();
    const std::vector<int64_t> bounds = any_boundaries(x.size(dim), any_between(1, 4));
    const int64_t count = unbinds ? x.size(dim) : std::ssize(bounds) - 1;
    const std::vector<int64_t> used = randint(0, count, {any_between(1, 5)}).to_vector<int64_t>();
    const auto joining = [&](const std::function<Tensor(int64_t)>& part) {
      Tensors chosen;
      for (const int64_t i : used) chosen.push_back(part(i));
      return unbinds ? stack(chosen) : cat(chosen, dim);
    };
    const auto by_parts = [&](const Tensors& in) {
      const Tensors parts = unbinds ? unbind(in[0], dim) : split(in[0], sizes_between(bounds), dim);
      return joining([&](int64_t i) { return parts[i]; });
    };
    const auto by_slices = [&](const Tensors& in) {
      return joining([&](int64_t i) {
        return unbinds ? in[0].select(dim, i) : in[0].slice(dim, bounds[i], bounds[i + 1]);
      });
    };
    expect_like_unfused(by_parts, by_slices, {x});
  });
}

DEVICE_TEST("split: as the reference") {
  const Tensor x = leaf(normal({2, 6, 3}, device));
  const Tensors parts = split(x, {1, 3, 2}, 1);
  const Tensors expected = reference::split(x, {1, 3, 2}, 1);
  for (size_t i = 0; i < expected.size(); ++i) expect_exact(parts[i], expected[i]);
  (sum(square(parts[0])) + sum(square(parts[1])) + sum(square(parts[2]))).backward();
  expect_exact(x.grad(), 2 * reference::split_backward(expected, 1));
}

DEVICE_TEST("split: gradients that lie in one buffer, in order or not") {
  const Tensor dy = floats({1, 2, 3, 4, 5, 6, 7, 8}, {2, 4}, device);
  const auto gradient = [&](size_t first, size_t second) {
    const Tensor x = leaf(normal({2, 4}, device));
    const Tensors halves = split(x, 2, 1);
    cat({halves[first], halves[second]}, 1).backward(dy);
    return x.grad();
  };
  expect_same_bits(gradient(0, 1), dy);
  CHECK(gradient(0, 1).raw_data() != dy.raw_data());
  expect_values(gradient(1, 0), {3, 4, 1, 2, 7, 8, 5, 6});
}

DEVICE_TEST("split and unbind: views of parts, beside other uses of the base") {
  const auto function = [](const Tensors& in) {
    const Tensors rows = unbind(in[0].slice(0, 1, 4), 0);
    return split(rows[2], 2)[1].select(0, 1) * rows[0] + in[0].select(0, 1);
  };
  expect_right_gradients(function, {normal({4, 4}, device, bf16)});
}

DEVICE_TEST("split and unbind: bad arguments are refused") {
  const Tensor x = normal({4}, device);
  EXPECT_ERROR(split(x, 0), "split: size must be 1 or more, but is 0");
  EXPECT_ERROR(split(x, {2}), "split: sizes must be 0 or more and add up to 4 for dim 0 of f32[4]");
  EXPECT_ERROR(split(x, {5, -1}), "but are [5,-1]");
  EXPECT_ERROR(split(x, {INT64_MAX, INT64_MAX, 6}), "add up to 4");
  EXPECT_ERROR(split(x, 2, 1), "split: dim must be from -1 to 0");
  EXPECT_ERROR(unbind(sum(x)), "has no axes");
}

}  // namespace
}  // namespace backreel::testing
