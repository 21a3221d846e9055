#include <algorithm>
#include <utility>

#include "tests/ops/reference/like_reference.h"

namespace backreel::testing {
namespace {

using reference::ReduceOp;

DEVICE_TEST("reductions over axes: each way to write a list") {
  const Tensor x = floats({1, 2, 3, 4, 5, 6}, {2, 3}, device);
  expect_exact(sum(x, {0}), tensor({5.0, 7.0, 9.0}));
  expect_exact(sum(x, {-1}, true), tensor({6.0, 15.0}, {2, 1}));
  expect_exact(sum(x, {1, 0}), scalar(21));
  expect_exact(sum(x, {}), scalar(21));
  expect_exact(sum(x, std::vector<int>{}, true), tensor({21.0}, {1, 1}));
  expect_exact(sum(x, std::vector<int>{1}), tensor({6.0, 15.0}));
  expect_exact(mean(x, {}), scalar(3.5));
  expect_exact(amax(x, {}), scalar(6));
  expect_exact(amin(x, {}), scalar(1));
  expect_exact(amin(x, 1), tensor({1.0, 4.0}));
  CHECK(logsumexp(x, {}).dim() == 0);
  expect_exact(sum(sum(x), {}), scalar(21));
}

DEVICE_TEST("reductions over axes: any axes and layouts, with ties") {
  using Op = Tensor (*)(const Tensor&, const std::vector<int>&, bool);
  const auto ops = std::to_array<std::pair<Op, ReduceOp>>({{sum, ReduceOp::sum},
                                                           {mean, ReduceOp::mean},
                                                           {logsumexp, ReduceOp::logsumexp},
                                                           {amax, ReduceOp::amax},
                                                           {amin, ReduceOp::amin}});
  for_each_seed(100, [&] {
    const std::pair<Op, ReduceOp> op = any_of(ops);
    const Tensor x =
        any_layout(randint(-3, 4, any_shape(1, 4, 1, 4), {.device = device}).to(any_of(kFloats)));
    std::vector<int> dims = argsort(rand({x.dim()})).to_vector<int>();
    dims.resize(any_between(1, x.dim()));
    Shape dropped;
    for (int axis = 0; axis < x.dim(); ++axis) {
      if (std::ranges::count(dims, axis) == 0) dropped.push_back(x.size(axis));
    }
    if (any_bool()) dims[0] -= x.dim();
    expect_like_reference(
        [&](const Tensor& in) { return op.first(in, dims, true); }, x, reference::reduce(op.second, x, dims),
        [&](const Tensor& dy) { return reference::reduce_backward(dy, op.second, x, dims); });
    expect_same_bits(op.first(x, dims, false), op.first(x, dims, true).reshape(dropped));
  });
}

DEVICE_TEST("reductions over axes: 16 bits are rounded once") {
  // Along either axis alone, 257 would round to 256 and the total to 0.
  const Tensor x = floats({256, 1, 1, -256}, {2, 1, 2}, device, bf16);
  expect_values(sum(x, {0, 2}), {2});
  expect_values(mean(x, {0, 2}), {0.5});
}

DEVICE_TEST("reductions over axes: integers, NaN and no elements") {
  const Tensor whole = integers({200, 100, 250, 7}, device).to(u8).reshape({2, 2});
  expect_same_bits(sum(whole, {0, 1}), scalar(557, {.dtype = i64}));
  expect_values(sum(whole > 100, {0, 1}), {2});
  expect_same_bits(amin(whole, {0, 1}), scalar(7, {.dtype = u8}));

  const Tensor x = leaf(floats({1, kNan, 3, 3}, {2, 2}, device));
  expect_values(amax(x, 1), {kNan, 3});
  sum(amax(x, 1)).backward();
  expect_values(x.grad(), {0, 1, 0.5, 0.5});

  const Tensor none = zeros({0, 2, 3}, {.device = device});
  expect_values(sum(none, {0, 2}), {0, 0});
  expect_values(logsumexp(none, {0, 2}), {-kInf, -kInf});
  CHECK(amax(none, {1, 2}).shape() == Shape{0});
  EXPECT_ERROR(amax(none, {0, 2}), "amax: there must be an element to choose");
  EXPECT_ERROR(amax(zeros({2, 0, 3}), {0, 1}),
               "amax: there must be an element to choose, but the input is f32[2,0,3]");
}

DEVICE_TEST("reductions over axes: bad arguments are refused") {
  const Tensor x = normal({2, 3}, device);
  EXPECT_ERROR(sum(x, {1, -1}), "sum: dims must list each axis once, but repeats 1 of f32[2,3]");
  EXPECT_ERROR(amin(x, {0, 2}), "amin: dim must be from -2 to 1");
  EXPECT_ERROR(mean(x > 0, {0, 1}), "mean: the input must be f16, bf16, f32 or f64, but is boolean[2,3]");
}

}  // namespace
}  // namespace backreel::testing
