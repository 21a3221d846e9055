#include <backreel/framework.h>

#include <memory>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// Lends pieces of one tensor, and never the same twice.
struct Lender {
  explicit Lender(Device device) : memory(empty({16 << 20}, {.dtype = u8, .device = device})) {}

  Framework framework() {
    const auto allocate = [this](size_t bytes) -> std::shared_ptr<void> {
      if (used + bytes + 256 > static_cast<size_t>(memory.numel())) return nullptr;
      used += -reinterpret_cast<uintptr_t>(memory.data<uint8_t>() + used) % 256;
      ++blocks;
      ++live;
      return {memory.data<uint8_t>() + std::exchange(used, used + bytes), [this](void*) { --live; }};
    };
    return {.device = memory.device(), .stream = nullptr, .allocate = allocate};
  }

  Tensor memory;
  size_t used = 0;
  int blocks = 0, live = 0;
};

DEVICE_TEST("run_in_framework: a result is allocated in its output, and the rest in the framework's memory") {
  Lender lender(device);
  const Tensor x = randn({300, 400}, {.device = device});
  const Tensor out = empty({300}, x.options());
  const Tensor transposed = empty({400, 300}, x.options()).transpose(0, 1);
  reset_peak_memory(device);
  const size_t peak = memory_stats(device).peak_bytes;
  run_in_framework(lender.framework(), {out, transposed, {}}, [&] {
    const Tensor sums = sum(exp(x), 1);
    const Tensor copy = x.transpose(0, 1).contiguous();
    CHECK((sums.raw_data() == out.raw_data() && copy.raw_data() == transposed.raw_data()));
    return Tensors{sums, copy.transpose(0, 1), x};
  });
  CHECK((lender.blocks > 0 && lender.live == 0));
  if (device.is_cuda()) CHECK(memory_stats(device).peak_bytes == peak);
  assert_equal(out, sum(exp(x), 1));
  assert_equal(transposed, x);
}

DEVICE_TEST("run_in_framework: results that took each other's outputs, or none, still arrive") {
  Lender lender(device);
  const Options options{.device = device};
  const Tensors outputs{empty({100}, options), empty({100}, options), ones({100}, options),
                        empty({100, 2}, options).select(1, 0)};
  run_in_framework(lender.framework(), outputs, [&] {
    const Tensor second = full({100}, 2, options);
    const Tensor first = full({100}, 1, options);
    return Tensors{first, second, {}, first + second};
  });
  CHECK(stack(outputs).select(1, 99).to_vector<int>() == std::vector{1, 2, 0, 3});
}

DEVICE_TEST("run_in_framework: small blocks share an allocation, and do not overlap") {
  Lender lender(device);
  const Tensor out = empty({30, 20'000}, {.device = device});
  run_in_framework(lender.framework(), {out}, [&] {
    Tensors rows;
    for (int row = 0; row < 30; ++row) rows.push_back(full({20'000}, row, out.options()));
    return Tensors{stack(rows)};
  });
  CHECK(lender.blocks == 3);
  assert_equal(out, arange(30, out.options()).unsqueeze(1).expand(out.shape()));
}

DEVICE_TEST("run_in_framework: bad calls") {
  Lender lender(device);
  const Framework framework = lender.framework();
  const Tensor out = empty({2}, {.device = device});
  const auto returning = [](const Tensors& results) { return [results] { return results; }; };
  CHECK_THROWS_WITH(run_in_framework(framework, {out}, returning({})),
                    doctest::Contains("1 outputs, but 0 results"));
  CHECK_THROWS_WITH(run_in_framework(framework, {out}, returning({out.to(f64)})),
                    doctest::Contains("a result must be f32[2]"));
  CHECK_THROWS_WITH(run_in_framework(framework, {out.expand({2, 2})}, returning({{}})),
                    doctest::Contains("an element for each position"));
  CHECK_THROWS_AS(run_in_framework(framework, {}, [&] { return Tensors{empty({1 << 30}, out.options())}; }),
                  OutOfMemory);
  const auto nested = [&] {
    run_in_framework(framework, {}, returning({}));
    return Tensors{};
  };
  CHECK_THROWS_WITH(run_in_framework(framework, {}, nested), doctest::Contains("from its own work"));
  CHECK(lender.live == 0);
}

GPU_TEST("run_in_framework: sizes come from the CPU, and a bad one on the GPU is thrown later") {
  Lender lender(device);
  const Tensor a = randn({200, 64}, {.dtype = bf16, .device = device});
  const Tensor b = randn({2, 64, 64}, a.options());
  const Tensor out = empty_like(a);
  const auto multiply = [&](const Tensor& sizes) {
    run_in_framework(lender.framework(), {out}, [&] { return Tensors{gmm(a, b, sizes)}; });
  };
  multiply(tensor({150, 50}));
  assert_equal(out, gmm(a, b, tensor({150, 50})));
  multiply(tensor({150, 51}, {.device = device}));
  CHECK_THROWS_WITH(synchronize(device), doctest::Contains("must add up to the 200 rows"));
  CHECK_THROWS_WITH(run_in_framework({.device = device}, {}, [] { return Tensors{}; }),
                    doctest::Contains("must lend"));
}

}  // namespace
}  // namespace backreel::testing
