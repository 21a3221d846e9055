#ifdef BACKREEL_TESTS_HAVE_CUDA
#include <cuda_runtime_api.h>
#endif

#include <thread>

#include "core/runtime/user_kernels.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

constexpr const char* kLacksStream = "but does not call cuda_stream()";

CPU_TEST("streams: an address that is taken outside any op needs a call of cuda_stream") {
  using detail::watch_user_kernels;
  const Tensor weight = leaf(ones({4, 4}));
  AdamW optimizer({weight});
  CHECK_NOTHROW(watch_user_kernels(device, [&] {
    const Function layer = [&](const Tensors& in) { return softmax(matmul(in[0], weight), 1); };
    sum(checkpoint(layer, {randn({2, 4})})).backward();
    clip_grad_norm({weight}, 1);
    optimizer.step();
    optimizer.zero_grad();
  }));
  EXPECT_ERROR(watch_user_kernels(device, [&] { weight.data<float>(), exp(weight); }), kLacksStream);
  const auto own_rule = [](const Tensor& dy) { return dy.raw_data(), dy * 2; };
  EXPECT_ERROR(
      watch_user_kernels(device, [&] { sum(record("mine", {weight}, weight, own_rule)).backward(); }),
      kLacksStream);
  CHECK_NOTHROW(watch_user_kernels(device, [&] { detail::note_cuda_stream_call(), weight.data<float>(); }));
}

#ifdef BACKREEL_TESTS_HAVE_CUDA

// Stands in for a user's kernel.
Tensor own_copy(const Tensor& x, cudaStream_t stream) {
  const Tensor copy = empty_like(x);
  CHECK(cudaMemcpyAsync(copy.raw_data(), x.raw_data(), x.numel() * sizeof(float), cudaMemcpyDeviceToDevice,
                        stream) == cudaSuccess);
  return copy;
}

GPU_TEST("streams: other threads keep the default stream and backreel's while a function is captured") {
  const Tensor theirs = full({2}, 5, {.device = device});
  const Tensor overwritten = ones({2}, {.device = device});
  void* source = theirs.raw_data();
  void* destination = overwritten.raw_data();
  std::array<float, 2> read{};
  const Function function = capture(device, [&](const Tensors& in) {
    const Tensor doubled = in[0] * 2;
    std::jthread([&] {
      CHECK(cudaMemcpy(read.data(), source, sizeof(read), cudaMemcpyDeviceToHost) == cudaSuccess);
      CHECK(cudaMemsetAsync(destination, 0, sizeof(read), cuda_stream(device)) == cudaSuccess);
    }).join();
    return doubled + 1;
  });
  expect_values(function({theirs}), {11, 11});
  CHECK((read[0] == 5 && read[1] == 5));
  // The other thread's work has run, and is no part of the graph.
  expect_values(overwritten, {0, 0});
  overwritten.detach().fill_(3);
  expect_values(function({overwritten}), {7, 7});
  expect_values(overwritten, {3, 3});
}

GPU_TEST("streams: the default stream stays in order with ops and replays") {
  const Tensor x = ones({2048, 2048}, {.device = device});
  const Function eager = [](const Tensors& in) { return matmul(matmul(in[0], in[0]), in[0]); };
  for (const Function& function : {eager, capture(device, eager)}) {
    const Tensor product = function({x});
    float last = 0;
    CHECK(cudaMemcpy(&last, product.data<float>() + product.numel() - 1, sizeof(last),
                     cudaMemcpyDeviceToHost) == cudaSuccess);
    CHECK(last == 2048 * 2048);
  }
}

GPU_TEST("streams: a user's work is replayed from cuda_stream, and refused on a stream from before") {
  const Tensor x = ones({2}, {.device = device});
  const Function asks =
      capture(device, [&](const Tensors& in) { return own_copy(in[0] * 2, cuda_stream(device)); });
  expect_values(asks({x}), {2, 2});
  expect_values(asks({x * 3}), {6, 6});

  for (cudaStream_t earlier : {cuda_stream(device), cudaStream_t{}}) {
    const Function keeps =
        capture(device, [&](const Tensors& in) { return own_copy(in[0] * 2, earlier) + 1; });
    EXPECT_ERROR(keeps({x}), kLacksStream);
  }
  expect_values(asks({x}), {2, 2});
}

GPU_TEST("streams: a user's work in place reaches a captured function's input") {
  const Function clear = capture(device, [&](const Tensors& in) {
    CHECK(cudaMemsetAsync(in[0].raw_data(), 0, sizeof(float), cuda_stream(device)) == cudaSuccess);
    return Tensor{};
  });
  for (int call = 0; call < 2; ++call) {
    const Tensor x = ones({2}, {.device = device});
    clear({x});
    expect_values(x, {0, 1});
  }
}

#endif

}  // namespace
}  // namespace backreel::testing
