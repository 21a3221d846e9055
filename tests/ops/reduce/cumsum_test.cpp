#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// One position at a time, with other ops.
Tensor cumsum_by_slices(const Tensor& x, int dim) {
  Tensors sums;
  for (int64_t i = 0; i < x.size(dim); ++i) sums.push_back(sum(x.slice(dim, 0, i + 1), dim, true));
  return sums.empty() ? x : cat(sums, dim);
}

DEVICE_TEST("cumsum: values and the gradient, by hand") {
  const Tensor x = leaf(floats({1, 2, 3, 4, 5, 6}, {2, 3}, device));
  expect_values(cumsum(x, 0), {1, 2, 3, 5, 7, 9});
  const Tensor y = cumsum(x, -1);
  expect_values(y, {1, 3, 6, 4, 9, 15});
  y.backward(floats({1, 10, 100, 2, 20, 200}, {2, 3}, device));
  expect_values(x.grad(), {111, 110, 100, 222, 220, 200});
}

DEVICE_TEST("cumsum: any shape, axis, layout and float type") {
  for_each_seed(60, [&] {
    const Shape shape = any_shape(1, 3, 0, any_of(std::array{5, 70}));
    const auto dim = static_cast<int>(any_between(0, std::ssize(shape) - 1));
    expect_like_unfused([dim](const Tensors& in) { return cumsum(in[0], dim); },
                        [dim](const Tensors& in) { return cumsum_by_slices(in[0], dim); },
                        {any_layout(normal(shape, device, any_of(kFloats)))});
  });
}

DEVICE_TEST("cumsum: a long axis and many columns, forward and backward") {
  for (const auto& [length, columns] : {std::pair{40001, 1}, {1025, 3}, {33, 130}}) {
    const Tensor x = ones({2, length, columns}, {.device = device, .requires_grad = true});
    const Tensor counts = arange(1, length + 1, {.dtype = f32}).unsqueeze(1).expand(x.shape());
    const Tensor y = cumsum(x, 1);
    expect_exact(y, counts);
    sum(y).backward();
    expect_exact(x.grad(), length + 1 - counts);
  }
}

DEVICE_TEST("cumsum: 16-bit floats do not stall, and integers and booleans give i64") {
  expect_values(cumsum(ones({1024}, {.dtype = bf16, .device = device}), 0).select(0, -1), {1024});
  const Tensor bytes = cumsum(tensor({200, 200, 200}, {.dtype = u8, .device = device}), 0);
  expect_same_bits(bytes, integers({200, 400, 600}, device));
  expect_same_bits(cumsum(tensor({true, false, true}, {.device = device}), 0), integers({1, 1, 2}, device));
  constexpr int64_t kPastDoubles = (int64_t{1} << 53) + 1;
  expect_same_bits(cumsum(integers({kPastDoubles, 2}, device), 0),
                   integers({kPastDoubles, kPastDoubles + 2}, device));
}

DEVICE_TEST("cumsum: bad arguments") {
  EXPECT_ERROR(cumsum(ones({2}, {.device = device}), 1), "cumsum: dim must be from -1 to 0");
  EXPECT_ERROR(cumsum(ones({2}, {.dtype = f8e5m2, .device = device}), 0),
               "cumsum: the input must be an integer");
  EXPECT_ERROR(cumsum(Tensor{}, 0), "cumsum: the input must hold a tensor");
}

}  // namespace
}  // namespace backreel::testing
