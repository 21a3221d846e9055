#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("append_to_cache: it is a copy into each sequence's slice, in any layout") {
  for_each_seed(40, [&] {
    const DType dtype = any_of(kFloats);
    const Shape shape = any_shape(4, 4, 0, 5);
    const int64_t tokens = any_between(0, shape[1]);
    const Tensor x = normal({shape[0], tokens, shape[2], shape[3]}, device, dtype);
    const Tensor lengths = randint(0, shape[1] - tokens + 1, {shape[0]});
    const Tensor expected = normal(shape, device, dtype);
    const Tensor cache = any_layout(expected.clone());
    for (int64_t b = 0; b < shape[0]; ++b) {
      const auto length = lengths.select(0, b).item<int64_t>();
      expected.select(0, b).slice(0, length, length + tokens).copy_(x.select(0, b));
    }
    append_to_cache(cache, any_layout(x), any_index_form(lengths, device));
    expect_same_bits(cache, expected);
  });
}

DEVICE_TEST("append_to_cache: x may be a part of the cache") {
  const Tensor cache = floats({1, 2, 3, 4}, {1, 4, 1, 1}, device);
  append_to_cache(cache, cache.slice(1, 0, 3), integers({1}, device));
  expect_values(cache, {1, 1, 2, 3});
}

DEVICE_TEST("append_to_cache: keys and values at once are as each alone, whatever their widths") {
  for_each_seed(30, [&] {
    const DType dtype = any_of(kFloats);
    const int64_t batch = any_between(0, 3);
    const int64_t tokens = any_between(0, 4);
    const Tensor lengths = randint(0, 6 - tokens, {batch});
    Tensors caches;
    Tensors news;
    Tensors expected;
    for (const int64_t width : {any_of(std::array{0, 3, 130}), any_of(std::array{0, 3, 130})}) {
      expected.push_back(normal({batch, 5, 2, width}, device, dtype));
      caches.push_back(any_layout(expected.back().clone()));
      news.push_back(any_layout(normal({batch, tokens, 2, width}, device, dtype)));
      append_to_cache(expected.back(), news.back(), lengths);
    }
    append_to_cache(caches[0], caches[1], news[0], news[1], any_index_form(lengths, device));
    expect_same_bits(cat(caches, 3), cat(expected, 3));
  });
}

DEVICE_TEST("append_to_cache: keys and values may share memory with each other's caches") {
  const Tensor both = floats({1, 2, 3, 4, 5, 6}, {1, 3, 1, 2}, device);
  const Tensor keys = both.slice(3, 0, 1);
  const Tensor values = both.slice(3, 1);
  append_to_cache(keys, values, values.slice(1, 0, 2), keys.slice(1, 0, 2), integers({1}, device));
  expect_values(both, {1, 2, 2, 1, 4, 3});
}

DEVICE_TEST("append_to_cache: a replay follows the length on the device") {
  const Tensor cache = zeros({1, 4, 1, 1}, {.device = device});
  Tensor length = integers({0}, device);
  const Function step = capture(device, [&](const Tensors& x) {
    append_to_cache(cache, x[0], length);
    length.copy_(length + 1);
    return sum(cache);
  });
  for (const double value : {5, 6, 7}) step({full({1, 1, 1, 1}, value)});
  expect_values(cache, {5, 6, 7, 0});
}

DEVICE_TEST("append_to_cache: bad arguments are named, and write nothing") {
  const Tensor cache = zeros({1, 3, 1, 1}, {.device = device});
  const Tensor x = ones({1, 2, 1, 1}, {.device = device});
  const Tensor start = integers({0}, device);
  EXPECT_FAULT(append_to_cache(cache, x, start + 2), "from 0 to 1, but lengths[0] is 2");
  EXPECT_FAULT(append_to_cache(cache, x, start - 1), "lengths[0] is -1");
  EXPECT_ERROR(append_to_cache(x, cache, start), "T up to S");
  EXPECT_ERROR(append_to_cache(cache, x.transpose(1, 2), start), "x [B, T, G, D]");
  EXPECT_ERROR(append_to_cache(cache, x.to(f64), start), "f64");
  EXPECT_ERROR(append_to_cache(cache, x, integers({0, 0}, device)), "lengths must be [B]");
  EXPECT_ERROR(append_to_cache(cache, leaf(x), start), "x must be untracked");
  EXPECT_ERROR(append_to_cache(leaf(cache), x, start), "must be untracked");
  const Tensor other = zeros_like(cache);
  EXPECT_FAULT(append_to_cache(cache, other, x, x, start + 2), "lengths[0] is 2");
  EXPECT_ERROR(append_to_cache(cache, other, x, leaf(x), start), "v must be untracked");
  EXPECT_ERROR(append_to_cache(cache, other.to(f64), x, x.to(f64), start), "k and v must have one dtype");
  EXPECT_ERROR(append_to_cache(cache, other, x, x.slice(1, 1), start), "one T and their caches one S");
  EXPECT_ERROR(append_to_cache(cache, other.slice(1, 1), x, x, start), "one T and their caches one S");
  expect_values(cat({cache, other}), {0, 0, 0, 0, 0, 0});
}

DEVICE_TEST("append_to_cache: backward notices a write to what it saved") {
  const Tensor cache = ones({1, 2, 1, 1}, {.device = device});
  const Tensor loss = sum(leaf(cache.clone()) * cache);
  append_to_cache(cache, cache.slice(1, 0, 1) * 2, integers({1}, device));
  EXPECT_ERROR(loss.backward(), "modified in place");
}

}  // namespace
}  // namespace backreel::testing
