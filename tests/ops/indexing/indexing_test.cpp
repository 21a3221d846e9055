#include "tests/support/testing.h"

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

DEVICE_TEST("indexing: gradients of rows that are cut into strips") {
  for (const int64_t width : {257, 700, 65537}) {
    const Tensor dy = randint(-4, 5, {3, width}, {.dtype = f32, .device = device});
    const auto expect_sums = [&](const Function& lookup, const Tensor& rows) {
      const Tensor x = leaf(zeros({2, width}, {.device = device}));
      lookup({x}).backward(dy);
      expect_exact(x.grad(), stack({sum(where(rows == 0, dy, 0), 0), sum(where(rows == 1, dy, 0), 0)}));
    };
    const Tensor by_element = randint(0, 2, {3, width}, {.device = device});
    expect_sums([&](const Tensors& in) { return gather(in[0], 0, by_element); }, by_element);
    const Tensor by_row = integers({1, 0, 1}, device);
    expect_sums([&](const Tensors& in) { return index_select(in[0], 0, by_row); }, by_row.unsqueeze(1));
  }
}

// Some ids are very common, as in text, and some never come.
Tensor skewed_ids(int64_t count, int64_t entries) {
  return (pow(rand({count}, {.dtype = f64}), 6) * static_cast<double>(entries - 1)).to(i64);
}

Tensor table_gradient(const Tensor& ids, const Tensor& dy, int64_t entries, DType grad_dtype) {
  Tensor table = leaf(normal({entries, dy.size(1)}, dy.device(), dy.dtype()));
  table.set_grad_dtype(grad_dtype);
  embedding(ids.to(dy.device()), table).backward(dy);
  return table.grad();
}

DEVICE_TEST("embedding: every id's gradient is added once, however the ids repeat") {
  for_each_seed(40, [&] {
    const int64_t count = any_of(std::array{1, 15, 16, 17, 32, 100, 1024, 1025, 5000});
    const int64_t entries = any_of(std::array{1, 3, 256, 512, 513});
    const int64_t width = any_of(std::array{1, 3, 8, 40});
    const DType dtype = any_of(kFloats);
    INFO(count, " ids of ", entries, " by ", width, " in ", dtype);
    const Tensor ids = skewed_ids(count, entries);
    const Tensor dy =
        randint(-4, 5, {count, width}, {.dtype = f64});  // Whole numbers add exactly in any order.
    const Tensor expected = zeros({entries, width}, {.dtype = f64});
    for (int64_t i = 0; i < dy.numel(); ++i) {
      expected.data<double>()[(ids.data<int64_t>()[i / width] * width) + (i % width)] += dy.data<double>()[i];
    }
    const Tensor given = any_layout(dy.to(dtype).to(device));
    with_each_kernel(device, [&] { expect_exact(table_gradient(ids, given, entries, dtype), expected); });
    if (dtype != f64) expect_same_bits(table_gradient(ids, given, entries, f32), expected.to(f32));
  });
}

DEVICE_TEST("embedding: 70000 ids add their gradients in one fixed order") {
  const Tensor ids = skewed_ids(70000, 300);
  const Tensor dy = normal({70000, 4}, device);
  const Tensor first = table_gradient(ids, dy, 300, f32);
  CHECK(error_ratio(first, table_gradient(ids, dy.to(f64).to(Device::cpu()), 300, f64)) < 1e-5);
  with_each_kernel(device, [&] { expect_same_bits(table_gradient(ids, any_layout(dy), 300, f32), first); });
}

GPU_TEST("embedding: the order of a long list's sums does not depend on the gradient's alignment [slow]") {
  constexpr int64_t kCount = 300'000;
  constexpr int64_t kWidth = 256;
  const Tensor ids = skewed_ids(kCount, 300);
  const Tensor shifted =
      randn({(kCount * kWidth) + 1}, {.device = device}).slice(0, 1).reshape({kCount, kWidth});
  expect_same_bits(table_gradient(ids, shifted, 300, f32), table_gradient(ids, shifted.clone(), 300, f32));
}

// They make a thread of the scatter-add sum 32, 48 and 256 terms, where shorter lists make it sum 16.
GPU_TEST("embedding: every gradient of a million ids is added once [slow]") {
  constexpr int64_t kEntries = 100'000;
  for (const auto& [count, width] : {std::pair{1'100'003, 128}, {6'200'001, 33}, {1'900'007, 576}}) {
    INFO(count, " ids by ", width);
    const Tensor ids = skewed_ids(count, kEntries);
    // Whole numbers add exactly in any order, and an outer product is quick to add up here.
    const Tensor by_id = randint(1, 4, {count, 1});
    const Tensor by_column = randint(1, 8, {width});
    const Tensor sums = zeros({kEntries, 1}, {.dtype = i64});
    for (int64_t i = 0; i < count; ++i) {
      sums.data<int64_t>()[ids.data<int64_t>()[i]] += by_id.data<int64_t>()[i];
    }
    const Tensor dy = by_id.to(bf16).to(device) * by_column.to(bf16).to(device);
    const Tensor expected = (sums.to(device) * by_column.to(device)).to(f32);
    for (const DType dtype : {f32, bf16}) {
      CHECK(sum(table_gradient(ids, dy, kEntries, dtype) != expected.to(dtype)).item<int64_t>() == 0);
    }
  }
}

DEVICE_TEST("indexing: bad indices are refused, and the next call works") {
  const Tensor x = leaf(floats({1, 2, 3, 4}, {2, 2}, device));
  EXPECT_ERROR(index_select(x, 0, tensor({0, 2})),
               "index_select: indices must be from 0 to 1, but the one at position 1 is 2");
  EXPECT_FAULT(embedding(integers({0, -1}, device), x),
               "embedding: indices must be from 0 to 1, but the one at position 1 is -1");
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

}  // namespace
}  // namespace backreel::testing
