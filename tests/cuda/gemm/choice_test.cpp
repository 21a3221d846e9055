#include "cuda/gemm/choice.h"

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::GmmParams;
using detail::Grouping;
using detail::KernelChoice;
using detail::MatmulParams;

constexpr int kHopper = 90;

// Only its address is looked at.
alignas(16) std::array<std::byte, 32> memory;

GmmParams aligned_gemm(DType dtype, Grouping grouping = Grouping::m) {
  GmmParams gemm{};
  gemm.grouping = grouping;
  gemm.dtype = gemm.out_dtype = dtype;
  gemm.groups.count = 3;
  gemm.groups.rows = 101;
  gemm.a = {.data = memory.data(), .batch_stride = 0, .leading_stride = 24, .column_major = false};
  gemm.b = {.data = memory.data(), .batch_stride = 960, .leading_stride = 40, .column_major = false};
  gemm.out = memory.data();
  gemm.n = 40;
  (grouping == Grouping::m ? gemm.k : gemm.m) = 24;
  return gemm;
}

std::string_view choice(const GmmParams& gemm, int compute_capability = kHopper,
                        KernelChoice forced = KernelChoice::automatic) {
  return name_of(detail::gpu::choose_gmm(gemm, compute_capability, forced));
}

CPU_TEST("gmm's choice: Hopper takes what its tensor cores may multiply") {
  for (const auto grouping : {Grouping::m, Grouping::k}) {
    CHECK(choice(aligned_gemm(bf16, grouping)) == "hopper");
    CHECK(choice(aligned_gemm(f16, grouping)) == "hopper");
    CHECK(choice(aligned_gemm(f64, grouping)) == "plain");
    GmmParams gemm = aligned_gemm(f32, grouping);
    CHECK(choice(gemm) == "hopper");
    gemm.allow_tf32 = true;
    CHECK(choice(gemm) == "hopper");
  }
}

CPU_TEST("gmm's choice: exact f32 stays on CUDA cores where f64 is slow") {
  const auto with_slow_f64 = [](const GmmParams& gemm) {
    return name_of(detail::gpu::choose_gmm(gemm, kHopper, KernelChoice::automatic, 64));
  };
  GmmParams gemm = aligned_gemm(f32);
  CHECK(with_slow_f64(gemm) == "portable");
  gemm.allow_tf32 = true;
  CHECK(with_slow_f64(gemm) == "hopper");
}

CPU_TEST("gmm's choice: older and newer GPUs take the portable kernel") {
  for (const int compute_capability : {80, 86, 89, 100, 120}) {
    CHECK(choice(aligned_gemm(bf16), compute_capability) == "portable");
    CHECK(choice(aligned_gemm(bf16), compute_capability, KernelChoice::tuned) == "portable");
  }
}

CPU_TEST("gmm's choice: what a tensor map cannot describe takes the portable kernel") {
  const auto choice_after = [](auto change, Grouping grouping = Grouping::m) {
    GmmParams gemm = aligned_gemm(bf16, grouping);
    change(gemm);
    return choice(gemm, kHopper, KernelChoice::tuned);
  };
  CHECK(choice_after([](GmmParams& p) { p.a.data = &memory[16]; }) == "hopper");
  CHECK(choice_after([](GmmParams& p) { p.a.data = &memory[8]; }) == "portable");
  CHECK(choice_after([](GmmParams& p) { p.b.data = &memory[2]; }) == "portable");
  CHECK(choice_after([](GmmParams& p) { p.a.leading_stride = 28; }) == "portable");
  CHECK(choice_after([](GmmParams& p) { p.b.batch_stride = 964; }) == "portable");
  CHECK(choice_after([](GmmParams& p) { p.b.batch_stride = int64_t{1} << 40; }) == "portable");
  CHECK(choice_after([](GmmParams& p) { p.n = 39; }) == "portable");
  CHECK(choice_after([](GmmParams& p) { p.k = 0; }) == "portable");
  CHECK(choice_after([](GmmParams& p) { p.groups.rows = 0; }) == "portable");
  CHECK(choice_after([](GmmParams& p) { p.groups.rows = int64_t{1} << 31; }) == "portable");
  CHECK(choice_after([](GmmParams& p) { p.groups.count = 1 << 27; }, Grouping::k) == "portable");
}

CPU_TEST("gmm's choice: a test can force each kernel") {
  CHECK(choice(aligned_gemm(bf16), kHopper, KernelChoice::plain) == "plain");
  CHECK(choice(aligned_gemm(bf16), kHopper, KernelChoice::portable) == "portable");
  CHECK(choice(aligned_gemm(bf16), kHopper, KernelChoice::tuned) == "hopper");
}

CPU_TEST("matmul's choice: the Hopper kernel takes one 16-bit GEMM with a large result") {
  const auto takes = [](auto change, int compute_capability = kHopper,
                        KernelChoice forced = KernelChoice::automatic) {
    const detail::Matrices operand{memory.data(), 0, 8192, false};
    MatmulParams gemm{bf16, bf16, operand, operand, nullptr, memory.data(), 1, 8192, 8192, 1024};
    change(gemm);
    return detail::gpu::as_hopper_gmm(gemm, compute_capability, forced).has_value();
  };
  const auto unchanged = [](MatmulParams&) {};
  CHECK(takes(unchanged));
  CHECK(takes([](MatmulParams& gemm) { gemm.b.column_major = true; }));
  CHECK(takes([](MatmulParams& gemm) { gemm.m = 1; }, kHopper, KernelChoice::tuned));
  CHECK(!takes(unchanged, 80));
  CHECK(!takes(unchanged, kHopper, KernelChoice::portable));
  CHECK(!takes([](MatmulParams& gemm) { gemm.m = 2048; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.n += 1; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.batch = 2; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.addend = gemm.out; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.a.column_major = true; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.out_dtype = f32; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.dtype = gemm.out_dtype = f32; }));
}

CPU_TEST("matmul's choice: the GEMV kernel takes a few rows times aligned, K-major weights") {
  const auto takes = [](auto change, KernelChoice forced = KernelChoice::automatic) {
    const detail::Matrices x{memory.data(), 0, 1 << 16, false};
    const detail::Matrices weights{memory.data(), 0, 1 << 16, true};
    MatmulParams gemm{bf16, bf16, x, weights, nullptr, memory.data(), 1, 2, 1001, 1024};
    change(gemm);
    return detail::gpu::takes_gemv(gemm, forced);
  };
  const auto unchanged = [](MatmulParams&) {};
  CHECK(takes(unchanged));
  CHECK(takes(unchanged, KernelChoice::portable));
  CHECK(takes([](MatmulParams& gemm) { gemm.m = 8; }));
  CHECK(takes([](MatmulParams& gemm) { gemm.addend = gemm.out; }));
  CHECK(takes([](MatmulParams& gemm) { gemm.out_dtype = f32; }));
  CHECK(takes([](MatmulParams& gemm) { gemm.dtype = gemm.out_dtype = f64; }));
  CHECK(takes([](MatmulParams& gemm) { gemm.m = 1, gemm.n = 50000; }));
  CHECK(!takes(unchanged, KernelChoice::plain));
  CHECK(!takes(unchanged, KernelChoice::tuned));
  CHECK(!takes([](MatmulParams& gemm) { gemm.batch = 2; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.a.column_major = true; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.b.column_major = false; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.a.data = &memory[2]; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.b.leading_stride += 4; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.k = 1020; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.m = 9, gemm.n = 1; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.k = 1 << 16, gemm.n = 1; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.n = 50000; }));
  CHECK(!takes([](MatmulParams& gemm) { gemm.m = 1, gemm.n = 50000, gemm.k = 8; }));
}

}  // namespace
}  // namespace backreel::testing
