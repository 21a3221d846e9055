#ifdef BACKREEL_TESTS_HAVE_CUDA
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#endif

#include <array>
#include <thread>

#include "core/runtime/device_guard.h"
#include "cuda/runtime/driver.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::DeviceGuard;
using detail::GpuContext;

// A driver with two GPUs.
struct MockDriver {
  static inline CUctx_st* current = nullptr;
  static inline std::vector<CUctx_st*> switches;

  static GpuContext gpu(int index) {
    static std::array<char, 2> contexts;
    return {.primary = reinterpret_cast<CUctx_st*>(&contexts.at(index)),
            .is_default = index == 0,
            .current = [] { return current; },
            .make_current = [](CUctx_st* context) { switches.push_back(current = context); }};
  }

  // Those that two nested guards make.
  static std::vector<CUctx_st*> switches_for(CUctx_st* callers, const GpuContext& gpu) {
    current = callers;
    switches.clear();
    {
      const DeviceGuard outer(gpu);
      const DeviceGuard inner(gpu);
      CHECK(current == gpu.primary);
    }
    return switches;
  }
};

CPU_TEST(
    "current device: a guard restores the caller's, initializes no other, and switches only if it must") {
  using Contexts = std::vector<CUctx_st*>;
  const GpuContext first = MockDriver::gpu(0);
  const GpuContext second = MockDriver::gpu(1);
  CHECK(MockDriver::switches_for(first.primary, second) == Contexts{second.primary, first.primary});
  CHECK(MockDriver::switches_for(second.primary, first) == Contexts{first.primary, second.primary});
  CHECK(MockDriver::switches_for(second.primary, second).empty());
  CHECK(MockDriver::switches_for(nullptr, second) == Contexts{second.primary, nullptr});
  CHECK(MockDriver::switches_for(nullptr, first) == Contexts{first.primary});
}

CPU_TEST("a driver that is too old is named with both versions") {
  CHECK(detail::gpu::why_driver_is_too_old(12040, 13000) ==
        "the NVIDIA driver supports CUDA 12.4, but backreel was built with CUDA 13.0. Install a driver for "
        "CUDA 13 or later, or build with an older toolkit");
}

#ifdef BACKREEL_TESTS_HAVE_CUDA

// Calls `check` after each kind of call that reaches CUDA.
void use_every_way(Device device, const std::function<void()>& check) {
  Tensor x = ones({64, 64}).to(device);
  check();
  expect_values(sum(matmul(x, x)), {64 * 64 * 64});
  check();
  expect_values(sum(capture(device, [](const Tensors& in) { return in[0] + 1; })({x})), {2 * 64 * 64});
  check();
  const Function fails = [](const Tensors&) -> Tensor { throw Error("on purpose"); };
  EXPECT_ERROR(capture(device, fails)({}), "on purpose");
  check();
  {
    Profiler profiler;
    exp(x);
    CHECK(profiler.stop().ops().at(0).device_seconds > 0);
  }
  check();
  from_blob(x.data<float>(), {4}, {device, {}, [](void*) {}});
  check();
  x = {};
  empty_cache(device);
  check();
  empty({1 << 20}, {.device = device});
  synchronize(device);
  check();
}

template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  void* function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  REQUIRE(function != nullptr);
  REQUIRE(reinterpret_cast<CUresult (*)(Arguments...)>(function)(arguments...) == CUDA_SUCCESS);
}

// A second context stands in for a second GPU.
GPU_TEST("current device: calls leave a context of the program's own current") {
  synchronize(device);
  CUcontext own = nullptr;
  call_driver("cuCtxCreate_v2", &own, 0U, CUdevice{0});
  use_every_way(device, [&] {
    CUcontext current = nullptr;
    call_driver("cuCtxGetCurrent", &current);
    CHECK(current == own);
  });
  call_driver("cuCtxDestroy_v2", own);
}

GPU_TEST("current device: a new thread can use the GPU") {
  std::jthread([&] { CHECK_NOTHROW(use_every_way(device, [] {})); }).join();
}

GPU_TEST("current device: calls for another GPU leave it, and cuda_stream changes it") {
  if (cuda_device_count() < 2) {
    MESSAGE("Skipped: it needs two GPUs.");
    return;
  }
  const auto expect_current = [](int expected) {
    int current = -1;
    CHECK(cudaGetDevice(&current) == cudaSuccess);
    CHECK(current == expected);
  };
  std::jthread([&] {
    use_every_way(Device::cuda(1), [&] { expect_current(0); });
    cuda_stream(Device::cuda(1));
    use_every_way(Device::cuda(0), [&] { expect_current(1); });
  }).join();
}

#endif

}  // namespace
}  // namespace backreel::testing
