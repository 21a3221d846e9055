#ifdef BACKREEL_TESTS_HAVE_CUDA
#include <cuda_runtime_api.h>
#endif

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// Memory on any device that stands in for a user's.
Tensor counted(int64_t count, Device device) { return arange(count, {.dtype = f32, .device = device}); }

CPU_TEST("from_blob: the tensor shares the memory, and is not counted") {
  std::vector<int16_t> mine{1, 2, 3, 4, 5, 6};
  const size_t before = memory_stats(device).live_bytes;
  const Tensor x = from_blob(mine.data(), {2, 3});
  CHECK((x.dtype() == i16 && x.raw_data() == mine.data() && memory_stats(device).live_bytes == before));
  mine[0] = 9;
  x.select(0, 1).zero_();
  expect_values(x, {9, 2, 3, 0, 0, 0});
  CHECK(mine[5] == 0);
}

DEVICE_TEST("from_blob: the deleter runs once, when the last view and the tape are done with it") {
  const Tensor memory = counted(6, device);
  std::vector<void*> deleted;
  const Tensor weight = leaf(ones({2}, {.device = device}));
  Tensor loss;
  {
    const Tensor x = from_blob(memory.raw_data(), f32, {3, 2},
                               {device, Shape{1, 3}, [&](void* data) { deleted.push_back(data); }});
    loss = sum(x.select(0, 2) * weight);
  }
  CHECK(deleted.empty());
  loss.backward();
  CHECK(deleted == std::vector{memory.raw_data()});
  expect_values(weight.grad(), {2, 5});
}

DEVICE_TEST("from_blob: it can be a parameter, and backward never takes it for a gradient's buffer") {
  const Tensor memory = counted(3, device);
  const auto lent = [&] { return from_blob(memory.data<float>(), {3}, {device}); };
  const Tensor x = leaf(ones({3}, {.device = device}));
  for (int pass = 0; pass < 2; ++pass) {
    sum(record("lends", {x}, x.detach().clone(), [&](const Tensor&) { return Tensors{lent()}; })).backward();
  }
  expect_values(x.grad(), {0, 2, 4});
  expect_values(memory, {0, 1, 2});

  const Tensor parameter = lent().set_requires_grad();
  sum(parameter).backward();
  SGD({parameter}, {.lr = 1}).step();
  expect_values(memory, {-1, 0, 1});
}

DEVICE_TEST("from_blob: overlaps are seen between tensors that were wrapped apart, and within one") {
  constexpr int64_t kCount = 100'000;
  const Tensor memory = counted(kCount + 1, device);
  from_blob(memory.data<float>() + 1, {kCount}, {device})
      .copy_(from_blob(memory.data<float>(), {kCount}, {device}));
  expect_same_bits(memory.slice(0, 1, kCount + 1), counted(kCount, device));

  const Tensor windows = from_blob(memory.data<float>() + 1, {2, 3}, {device, Shape{2, 1}});
  expect_values(windows, {0, 1, 2, 2, 3, 4});
  expect_values(sum(windows, 1), {3, 9});
  EXPECT_ERROR(windows.detach().zero_(), "may overlap itself");
}

DEVICE_TEST("from_blob: bad arguments are refused, and the memory stays the caller's") {
  const Tensor memory = counted(4, device);
  int deleted = 0;
  const auto wrap = [&](void* data, const Shape& shape, const std::optional<Shape>& strides = {}) {
    return from_blob(data, f32, shape, {device, strides, [&](void*) { ++deleted; }});
  };
  void* data = memory.raw_data();
  EXPECT_ERROR(wrap(nullptr, {1}), "the pointer is null");
  EXPECT_ERROR(wrap(static_cast<char*>(data) + 2, {1}), "must be aligned to 4 bytes");
  EXPECT_ERROR(wrap(data, {-1}), "must not be negative");
  EXPECT_ERROR(wrap(data, {2, 2}, Shape{1}), "needs 2 strides");
  EXPECT_ERROR(wrap(data, {2}, Shape{-1}), "strides must not be negative");
  EXPECT_ERROR(wrap(data, {3}, Shape{INT64_MAX}), "overflow");
  float on_host = 0;
  if (device.is_cuda()) EXPECT_ERROR(wrap(&on_host, {1}), "not to memory of cuda:0");
  CHECK(deleted == 0);

  expect_values(wrap(data, {1, 2}, Shape{-7, 3}), {0, 3});
  expect_values(wrap(nullptr, {0, 2}), {});
  CHECK(deleted == 2);
}

#ifdef BACKREEL_TESTS_HAVE_CUDA
GPU_TEST("from_blob: the deleter waits for queued kernels, also where a capture drops the tensor") {
  const Tensor memory = counted(4, device);
  int idle_deletions = 0;
  const auto lent = [&] {
    const auto deleter = [&](void*) {
      idle_deletions += cudaStreamQuery(cuda_stream(device)) == cudaSuccess ? 1 : 0;
    };
    return from_blob(memory.data<float>(), {4}, {device, {}, deleter});
  };
  const Tensor large = normal({4096, 4096}, device);
  for (int i = 0; i < 4; ++i) matmul(large, large);
  const Tensor doubled = lent() * 2;
  CHECK(idle_deletions == 1);

  Tensor dropped = lent();
  const Function drops = [&](const Tensors& in) {
    dropped = {};
    return in[0] + 1;
  };
  expect_values(capture(device, drops)({doubled}), {1, 3, 5, 7});
  CHECK(idle_deletions == 2);
}
#endif

GPU_TEST("from_blob: a capture sees overlaps with external memory, and cannot wrap any") {
  const Tensor memory = counted(4, device);
  const auto lent = [&] { return from_blob(memory.data<float>(), {4}, {device}); };
  const Function writes = [&](const Tensors& in) { return memory.detach().zero_() + in[0]; };
  EXPECT_ERROR(capture(device, writes)({lent()}), "overlaps another tensor");
  const Function wraps = [&](const Tensors& in) { return lent() + in[0]; };
  EXPECT_ERROR(capture(device, wraps)({memory}), "from_blob: inside a captured function");
}

}  // namespace
}  // namespace backreel::testing
