#ifdef BACKREEL_TESTS_HAVE_CUDA
#include <cuda_runtime_api.h>
#endif

#include "tests/ops/gemm/gmm_expectations.h"

// Cases aimed at the Hopper kernel. On another GPU they test the portable one.
namespace backreel::testing {
namespace {

constexpr std::array kTensorCoreFloats{f16, bf16, f32};

bool is_hopper([[maybe_unused]] Device device) {
  int major = 0;
#ifdef BACKREEL_TESTS_HAVE_CUDA
  REQUIRE(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.index()) == cudaSuccess);
#endif
  return major == 9;
}

// The output and both gradients.
Tensors all_gemms(const Tensor& a_values, const Tensor& b_values, const Tensor& sizes, const Tensor& dy) {
  const Tensor a = leaf(a_values);
  const Tensor b = leaf(b_values);
  const Tensor out = gmm(a, b, sizes, {.allow_tf32 = true});
  out.backward(dy);
  return {out.detach(), a.grad(), b.grad()};
}

DEVICE_TEST("gmm: names the kernel that a call would take") {
  const auto name = [&](DType dtype, int64_t k, const GmmOptions& options = {}) {
    return gmm_kernel_name(normal({4, k}, device, dtype), normal({1, k, 8}, device, dtype), tensor({4}),
                           options);
  };
  EXPECT_ERROR(name(f16, 16, {.trans_b = true}), "with one K");
  if (device.is_cpu()) {
    CHECK(name(bf16, 8) == "cpu");
    return;
  }
  const std::string_view fastest = is_hopper(device) ? "hopper" : "portable";
  CHECK(name(bf16, 8) == fastest);
  CHECK(name(f32, 4, {.allow_tf32 = true}) == fastest);
  CHECK(name(bf16, 9) == "portable");
  CHECK(name(f32, 8) == fastest);
  CHECK(name(f32, 7) == "portable");
  CHECK(name(f64, 8) == "plain");
}

GPU_TEST("gmm: tiles of every height") {
  // Work that would leave part of the GPU idle is cut lower, hence the repeats.
  std::vector<int64_t> sizes(320);
  for (int64_t group = 0; group < std::ssize(sizes); ++group) {
    sizes[group] = (group * 16 % 256) + any_between(1, 16);
  }
  for (const DType dtype : kTensorCoreFloats) {
    expect_right_on_random_data(sizes, 24, 16, device, dtype);
    for (const int64_t k : {40, 104, 168, 232}) {
      expect_right_on_random_data({9, 20, 40, 60}, k, 136, device, dtype);
    }
  }
}

GPU_TEST("gmm: aligned windows of larger tensors") {
  for_each_seed(24, [&] {
    const DType dtype = any_of(kTensorCoreFloats);
    const auto window = [&](const Shape& shape) {
      Shape padded;
      for (const int64_t size : shape) padded.push_back((size / 8 * 8) + 24);
      Tensor view = full(padded, kNan, {.dtype = dtype, .device = device});
      for (int axis = 0; axis < std::ssize(shape); ++axis) view = view.slice(axis, 8, 8 + shape[axis]);
      view.copy_(exact_in_tf32(shape, device, dtype));
      return view;
    };
    const int64_t rows = any_between(1, 600);
    // A GEMM needs only its own output's width aligned, so with an odd one the gradients take different
    // kernels.
    const auto any_width = [] { return any_bool() ? 8 * any_between(1, 40) : any_between(1, 320); };
    const int64_t k = any_width();
    const int64_t n = any_width();
    const Tensor b = any_bool() ? window({3, k, n}) : window({3, n, k}).transpose(1, 2);
    expect_gmm_like_reference(window({rows, k}), b, tensor(sizes_between(any_boundaries(rows, 3))),
                              window({rows, n}), {.allow_tf32 = true});
  });
}

GPU_TEST("gmm: tall tiles whose accumulators are promoted [slow]") {
  constexpr int64_t kLongK = 16500;
  // Tiles stay tall among many groups, be they empty or, for `db`, all alike.
  std::vector<int64_t> one_of_many(600);
  one_of_many[1] = 250;
  const Tensor wide = whole_numbers({250, kLongK}, device, f16);
  const Tensor b = whole_numbers({1, kLongK, 8}, device, f16);
  expect_exact(gmm(wide, b.expand({600, kLongK, 8}), tensor(one_of_many)),
               reference::gmm(wide, b, tensor({250})));

  constexpr int64_t kGroups = 70;
  const auto in_each_group = [](const Tensor& rows) {
    return rows.expand({kGroups, kLongK, rows.size(1)}).reshape({-1, rows.size(1)});
  };
  const Tensor a = whole_numbers({kLongK, 248}, device, f16);
  const Tensor dy = whole_numbers({kLongK, 8}, device, f16);
  const Tensor matrices = leaf(whole_numbers({kGroups, 248, 8}, device, f16));
  gmm(in_each_group(a), matrices, tensor(std::vector(kGroups, kLongK))).backward(in_each_group(dy));
  const Tensor db = reference::gmm_backward(dy, a, matrices.slice(0, 0, 1), tensor({kLongK})).db;
  expect_exact(matrices.grad(), db.expand(matrices.shape()));
}

GPU_TEST("gmm: a bad size late among many tiles leaves nothing behind") {
  const Options where{.dtype = bf16, .device = device};
  const Tensor a = ones({4000, 8}, where);
  const Tensor b = ones({200, 8, 8}, where);
  std::vector<int64_t> sizes(200, 20);
  for (const int64_t bad : {int64_t{-1}, int64_t{19}, int64_t{900}, std::numeric_limits<int64_t>::max()}) {
    sizes[170] = bad;
    EXPECT_FAULT(all_gemms(a, b, integers(sizes, device), a), "gmm: batch_sizes must");
    sizes[170] = 20;
    // A new value each time, so that a skipped tile cannot hide behind reused memory.
    const auto value = static_cast<double>((bad % 7) + 9);
    const Tensors products = all_gemms(a * value, b, integers(sizes, device), a);
    expect_exact(products[0], full(a.shape(), 8 * value));
    expect_exact(products[2], full(b.shape(), 20 * value));
  }
}

GPU_TEST("gmm: any aligned shapes [slow]") {
  for_each_seed(12, [&] {
    const int64_t groups = any_of(std::array{1, 3, 8, 40});
    const int64_t rows = any_of(std::array{30, 500, 3000});
    expect_right_on_random_data(sizes_between(any_boundaries(rows, groups)), 8 * any_between(1, 80),
                                8 * any_between(1, 80), device, any_of(kTensorCoreFloats));
  });
}

// A launch overlaps the end of the one before it, whose output it reads and whose input's memory it reuses.
GPU_TEST("gmm: a chain of calls, each on the last one's output [slow]") {
  constexpr int64_t kWidth = 512;
  constexpr int kLinks = 100;
  const Options where{.dtype = bf16, .device = device};
  const Tensor rotation = zeros({kWidth, kWidth});
  for (int64_t i = 0; i < kWidth; ++i) rotation.data<float>()[(i * kWidth) + ((i + 1) % kWidth)] = 1;
  const Tensor b = rotation.to(bf16).to(device).expand({5, kWidth, kWidth});
  for (const int64_t rows : {40, 20000}) {
    const Tensor sizes = integers(sizes_between(any_boundaries(rows, 5)), device);
    const Tensor first = randn({rows, kWidth}, where);
    Tensor last = first;
    for (int link = 0; link < kLinks; ++link) last = gmm(last, b, sizes);
    expect_exact(last, cat({first.slice(1, kWidth - kLinks, kWidth), first.slice(1, 0, kWidth - kLinks)}, 1));
  }
}

GPU_TEST("gmm: the same bits whichever block takes a tile [slow]") {
  for (const DType dtype : kTensorCoreFloats) {
    const Tensor a = normal({12000, 776}, device, dtype);
    const Tensor b = normal({9, 776, 1032}, device, dtype);
    const Tensor dy = normal({12000, 1032}, device, dtype);
    const Tensor sizes = integers(sizes_between(any_boundaries(12000, 9)), device);
    const Tensors first = all_gemms(a, b, sizes, dy);
    for (int run = 0; run < 4; ++run) {
      const Tensors again = all_gemms(a, b, sizes, dy);
      for (size_t i = 0; i < first.size(); ++i) expect_same_bits(again[i], first[i]);
    }
  }
}

GPU_TEST("gmm: needs no memory beyond its results [slow]") {
  constexpr size_t kBookkeeping = 1 << 16;
  const Tensor a = leaf(normal({8192, 1024}, device, bf16));
  Tensor b = leaf(normal({8, 1024, 2048}, device, bf16));
  b.set_grad_dtype(f32);
  const Tensor dy = normal({8192, 2048}, device, bf16);
  const Tensor sizes = integers(sizes_between(any_boundaries(8192, 8)), device);

  reset_peak_memory(device);
  const size_t before = memory_stats(device).live_bytes;
  CHECK_FALSE(gmm_kernel_name(a, b, sizes).empty());
  CHECK(memory_stats(device).peak_bytes == before);
  const Tensor out = gmm(a, b, sizes);
  out.backward(dy);
  const auto results = static_cast<size_t>((2 * out.numel()) + (2 * a.numel()) + (4 * b.numel()));
  CHECK(memory_stats(device).peak_bytes <= before + results + kBookkeeping);
}

}  // namespace
}  // namespace backreel::testing
