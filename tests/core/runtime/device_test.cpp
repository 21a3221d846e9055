#include <thread>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

CPU_TEST("Device: parses and prints") {
  CHECK(Device::parse("cpu") == Device::cpu());
  CHECK(Device::parse("auto") == Device::best());
  CHECK(Device::best().is_cuda() == (cuda_device_count() > 0));
  CHECK(printed(Device::cpu()) == "cpu");
  for (const char* name : {"", "gpu", "cuda:", "cuda:0x", "CPU", "cuda:99999999999"}) {
    EXPECT_ERROR(Device::parse(name), "Device::parse: the name must be cpu, cuda, cuda:N or auto");
  }
  EXPECT_ERROR(Device::cuda(cuda_device_count()), cuda_device_count() == 0
                                                      ? "Device::cuda: there is no GPU: "
                                                      : "Device::cuda: the index must be");
  EXPECT_ERROR(cuda_stream(Device::cpu()), "cuda_stream: the device must be a GPU, but is cpu");
}

GPU_TEST("Device: names a GPU and its stream") {
  CHECK(Device::parse("cuda") == device);
  CHECK(Device::parse("cuda:0") == device);
  CHECK(printed(device) == "cuda:0");
  CHECK(cuda_stream(device) != nullptr);
}

GPU_TEST("Device: ops refuse mixed devices") {
  const Tensor here = ones({2, 2}, {.device = device});
  const Tensor host = ones({2, 2});
  EXPECT_ERROR(here + host, "add: a and b must be on one device, but are f32[2,2] cuda:0 and f32[2,2] cpu");
  EXPECT_ERROR(matmul(host, here), "matmul: a and b must be on one device");
  EXPECT_ERROR(cat({here, host}, 0), "must have the same dtype and device");
  EXPECT_ERROR(where(host > 0, here, here), "where: the condition and a must be on one device");
  EXPECT_ERROR(nearest(here, host), "nearest: x and y must be on one device");
  EXPECT_ERROR(gmm(here, host.unsqueeze(0), tensor({2})), "gmm: a and b must be on one device");
  EXPECT_ERROR(token_shift_cached(here.unsqueeze(1), {.cache = host}),
               "token_shift: x and cache must be on one device");
  EXPECT_ERROR(gmm(host, host.unsqueeze(0), integers({2}, device)),
               "gmm: batch_sizes must be on the CPU or on the data's device (cpu), but is i64[1] cuda:0");
  EXPECT_ERROR(leaf(here).backward(host), "backward: grad_output and the result must be on one device");
}

GPU_TEST("Device: the next blocking call reports the first fault, once") {
  const Tensor x = arange(4, {.device = device});
  const Tensor spoiled = index_select(x, 0, integers({9}, device));
  embedding(integers({-1}, device), x.unsqueeze(1));
  EXPECT_ERROR(spoiled.item<int>(),
               "index_select: indices must be from 0 to 3, but the one at position 0 is 9");
  expect_values(x + 1, {1, 2, 3, 4});
}

DEVICE_TEST("Device: threads with tapes of their own share a leaf") {
  const Tensor weight = leaf(ones({4, 4}, {.device = device}));
  const NoGrad only_on_this_thread;
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int pass = 0; pass < 50; ++pass) {
          sum(matmul(ones({1, 4}, {.device = device}), weight)).backward();
        }
      });
    }
  }
  expect_exact(weight.grad(), full({4, 4}, 200));
}

}  // namespace
}  // namespace backreel::testing
