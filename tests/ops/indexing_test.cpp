#include "testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("index_select: equals stacking the slices, for any layout and dtype") {
  for_each_seed(80, [&] {
    const Tensor x = any_layout(randint(0, 8, any_shape(1, 3, 1, 8), {.device = device}).to(any_of(kDTypes)));
    const auto axis = static_cast<int>(any_between(0, x.dim() - 1));
    const Tensor index = randint(0, x.size(axis), {any_between(1, 9)});
    Tensors slices;
    for (const int64_t position : index.to_vector<int64_t>()) slices.push_back(x.select(axis, position));
    expect_same_bits(index_select(x, axis, any_index_form(index, device)), stack(slices, axis));
  });
}

DEVICE_TEST("gather, embedding and index_add: values") {
  const Tensor x = floats({1, 2, 3, 4, 5, 6}, {2, 3}, device);
  expect_exact(gather(x, 1, tensor({2, 2, 0, 1}, {2, 2})), tensor<float>({3, 3, 4, 5}, {2, 2}));
  expect_values(gather(x, 0, tensor({1, 0}, {1, 2})), {4, 2});
  expect_exact(embedding(tensor({1, 0}, {2, 1}), x), tensor<float>({4, 5, 6, 1, 2, 3}, {2, 1, 3}));
  expect_values(index_add(x, 1, integers({2, 0, 2}, device), x * 10), {21, 2, 43, 54, 5, 106});
  CHECK(index_select(x, 0, integers({}, device)).shape() == Shape{0, 3});
}

DEVICE_TEST("indexing: gradients add up over repeated indices") {
  for (const DType dtype : kFloats) {
    const Tensor x = any_layout(normal({3, 4, 2}, device, dtype));
    const auto indices = [&](const Shape& shape) { return any_index_form(randint(0, 4, shape), device); };
    expect_right_gradients([](const Tensors& in) { return index_select(in[0], 1, in[1]); },
                           {x, indices({7})});
    expect_right_gradients([](const Tensors& in) { return gather(in[0], 1, in[1]); },
                           {x, indices({2, 6, 2})});
    expect_right_gradients([](const Tensors& in) { return embedding(in[1], in[0]); },
                           {x.select(0, 0), indices({2, 5})});
    expect_right_gradients([](const Tensors& in) { return index_add(in[0], 1, in[1], in[2]); },
                           {x, indices({3}), normal({3, 3, 2}, device, dtype)});
  }
}

DEVICE_TEST("embedding: 70000 ids add their gradients in one fixed order") {
  const Tensor ids = randint(0, 300, {70000});
  const Tensor dy = normal({70000, 4}, Device::cpu());
  std::vector<float> expected(size_t{300} * 4);
  for (int64_t i = 0; i < dy.numel(); ++i) {
    expected[(ids.data<int64_t>()[i / 4] * 4) + (i % 4)] += dy.data<float>()[i];
  }

  const Tensor table = leaf(normal({300, 4}, device));
  embedding(ids.to(device), table).backward(dy.to(device));
  expect_same_bits(table.grad(), tensor(expected, {300, 4}));
}

DEVICE_TEST("indexing: bad indices are refused, and the next call works") {
  const Tensor x = leaf(floats({1, 2, 3, 4}, {2, 2}, device));
  EXPECT_ERROR(index_select(x, 0, tensor({0, 2})),
               "index_select: indices must be from 0 to 1, but number 1 is 2");
  EXPECT_FAULT(embedding(integers({0, -1}, device), x),
               "embedding: indices must be from 0 to 1, but number 1 is -1");
  EXPECT_FAULT(gather(x, 1, integers({0, 1 << 30}, device).unsqueeze(1)),
               "gather: indices must be from 0 to 1");
  EXPECT_FAULT(index_add(x, 0, integers({0, 7}, device), x), "index_add: indices must be from 0 to 1");
  EXPECT_FAULT(sum(embedding(integers({1 << 30}, device), x)).backward(), "embedding: indices must be");
  EXPECT_ERROR(index_select(x.slice(0, 0, 0), 0, integers({0}, device)),
               "index_select: there is nothing to index");
  EXPECT_ERROR(index_select(x, 0, ones({1})), "index_select: the index must be i32 or i64");
  EXPECT_ERROR(gather(x, 0, tensor({0})), "gather: the index must have as many axes as x");
  expect_values(index_select(x, 0, integers({1}, device)), {3, 4});
}

DEVICE_TEST("Routing: sorts by expert, and keeps the tokens' order") {
  const Routing routing(integers({3, 0, 0, 1, 3, 1}, device).reshape({3, 2}), 5);
  expect_same_bits(routing.batch_sizes(), integers({2, 2, 0, 2, 0}, device));
  expect_values(routing.dispatch(floats({10, 20, 30}, {3, 1}, device)), {10, 20, 20, 30, 10, 30});
  expect_values(routing.combine(floats({1, 2, 3, 4, 5, 6}, {6, 1}, device),
                                floats({1, 10, 1, 10, 1, 10}, {3, 2}, device)),
                {15, 32, 46});
  expect_values(Routing(zeros({0, 2}, {.dtype = i32, .device = device}), 2).batch_sizes(), {0, 0});
}

DEVICE_TEST("Routing: a routed layer equals each token visiting its experts") {
  for (const int64_t tokens : {1, 50, 70000}) {
    const int64_t expert_count = (tokens / 10) + 3;
    const Tensor x = normal({tokens, 3}, device);
    const Tensor matrices = normal({expert_count, 3, 2}, device);
    const Tensor experts = randint(0, expert_count, {tokens, 2}, {.device = device});
    const Tensor weights = normal({tokens, 2}, device);
    const Routing routing(experts, expert_count);
    const Tensor visited = index_select(matrices, 0, experts.reshape({-1})).reshape({tokens, 2, 3, 2});
    const Tensor answers = sum(visited * x.reshape({tokens, 1, 3, 1}), 2);
    expect_rounded(routing.combine(gmm(routing.dispatch(x), matrices, routing.batch_sizes()), weights),
                   sum(answers * weights.unsqueeze(-1), 1));
  }
}

DEVICE_TEST("Routing: gradients") {
  const auto layer = [](const Tensors& in) {
    const Routing routing(in[0], 3);
    return routing.combine(gmm(routing.dispatch(in[1]), in[2], routing.batch_sizes()), in[3]);
  };
  for (const DType dtype : kFloats) {
    expect_right_gradients(layer, {randint(0, 3, {5, 2}, {.device = device}), normal({5, 4}, device, dtype),
                                   normal({3, 4, 2}, device, dtype), normal({5, 2}, device, dtype)});
  }
}

DEVICE_TEST("Routing: bad arguments are refused") {
  const Tensor experts = integers({0, 3}, device).reshape({2, 1});
  EXPECT_FAULT(Routing(experts, 3), "Routing: experts must be from 0 to 2, but number 1 is 3");
  const Routing routing(experts, 4);
  EXPECT_ERROR(routing.dispatch(normal({3, 2}, device)),
               "dispatch: x must be [2, width] for experts of shape [2,1]");
  EXPECT_ERROR(routing.combine(normal({2, 2}, device), normal({2}, device)),
               "combine: weights must be [2,1]");
}

}  // namespace
}  // namespace backreel::testing
