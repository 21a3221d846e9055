#include "cuda/gemm/realignment.h"

#include "ops/gemm/matrix_operand.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::KernelChoice;
using detail::KernelOverride;
using detail::MatmulParams;
using detail::Matrices;
using detail::gpu::CopyLines;
using detail::gpu::Lines;
using detail::gpu::realign::Plan;

void copy_on_host(const CopyLines& copy) {
  for (int64_t thread = 0; thread < copy.threads(); ++thread) copy(thread);
}

// What cuBLAS's manual asks for its fastest kernels.
bool suits_tensor_cores(const MatmulParams& gemm) {
  const auto suits = [](const Matrices& matrices, int64_t rows, int64_t columns) {
    const int64_t length = matrices.column_major ? rows : columns;
    return detail::gpu::is_aligned(matrices.data) &&
           (length | matrices.leading_stride | matrices.batch_stride) % 8 == 0;
  };
  return suits(gemm.a, gemm.m, gemm.k) && suits(gemm.b, gemm.k, gemm.n) && gemm.n % 8 == 0 &&
         detail::gpu::is_aligned(gemm.out) && detail::gpu::is_aligned(gemm.addend);
}

CPU_TEST("realignment: the copy takes every pair of alignments, pads with zeros, and writes nothing else") {
  constexpr int64_t kPitch = 61;
  const Tensor source = (arange(3 * kPitch) + 1).to(i16);
  const auto lines_in = [](const Tensor& memory, int64_t offset, int64_t lines, int64_t length) {
    return Lines{
        static_cast<std::byte*>(memory.raw_data()) + (2 * offset), 1, lines, 2 * length, 0, 2 * kPitch};
  };
  for (int64_t offsets = 0; offsets < 64; ++offsets) {
    for (const auto& [from_length, to_length] : {std::pair{1, 8}, {9, 2}, {45, 48}, {48, 41}, {32, 32}}) {
      const int64_t from = offsets / 8;
      const int64_t to = offsets % 8;
      const Tensor destination = full({3 * kPitch}, -1, {.dtype = i16});
      copy_on_host(
          CopyLines(lines_in(destination, to, 3, to_length), lines_in(source, from, 2, from_length)));
      std::vector<int> expected(3 * kPitch, -1);
      for (int64_t line = 0; line < 3; ++line) {
        for (int64_t i = 0; i < to_length; ++i) {
          const bool has_source = line < 2 && i < from_length;
          expected[(line * kPitch) + to + i] =
              has_source ? static_cast<int>((line * kPitch) + from + i + 1) : 0;
        }
      }
      CHECK(destination.to_vector<int>() == expected);
    }
  }
}

struct Case {
  Tensor a, b, addend;

  // Small integers, so that every sum is exact.
  static Case any(Device device) {
    constexpr std::array<int64_t, 6> kSizes{1, 7, 8, 19, 24, 35};
    const int64_t batch = any_of(std::array<int64_t, 3>{1, 1, 3});
    const int64_t m = any_of(kSizes);
    const int64_t n = any_of(kSizes);
    const int64_t k = any_of(kSizes);
    const DType dtype = any_bool() ? bf16 : f16;
    const auto values = [&](const Shape& shape, DType type) {
      return randint(-2, 3, shape).to(type).to(device);
    };
    const auto operand = [&](int64_t rows, int64_t columns) {
      const int64_t count = any_bool() ? batch : 1;
      const Tensor matrices = any_bool() ? values({count, rows, columns}, dtype)
                                         : values({count, columns, rows}, dtype).transpose(1, 2);
      return (any_bool() ? matrices : any_layout(matrices)).expand({batch, rows, columns});
    };
    Case drawn{.a = operand(m, k), .b = operand(k, n), .addend = {}};
    const int64_t skipped = any_between(0, 1);
    drawn.addend = values({skipped + (batch * m * n)}, any_bool() ? dtype : f32)
                       .slice(0, skipped)
                       .reshape({batch, m, n});
    return drawn;
  }

  Tensor product() const { return matmul(a.to(Device::cpu()).to(f64), b.to(Device::cpu()).to(f64)); }
};

CPU_TEST("realignment: its aligned tiles, run on the host, make up the GEMM") {
  for_each_seed(300, [&] {
    const Case given = Case::any(device);
    const detail::MatrixOperand a(given.a);
    const detail::MatrixOperand b(given.b);
    const bool adds = any_bool();
    const Tensor out =
        adds && any_bool() ? given.addend : full(given.addend.shape(), kNan, given.addend.options());
    const Tensor expected = adds ? given.product() + given.addend.to(f64) : given.product();
    const MatmulParams gemm{.dtype = given.a.dtype(),
                            .out_dtype = out.dtype(),
                            .a = a.view(),
                            .b = b.view(),
                            .addend = adds ? given.addend.raw_data() : nullptr,
                            .out = out.raw_data(),
                            .batch = out.size(0),
                            .m = out.size(1),
                            .n = out.size(2),
                            .k = given.a.size(2)};
    const auto plan = Plan::of(gemm, {.choice = KernelChoice::tuned, .split = any_bool()});
    REQUIRE(plan.has_value() != suits_tensor_cores(gemm));
    if (!plan) return;
    // Every bit set is NaN, which shows any padding that is left unwritten.
    const int64_t bytes = plan->scratch_bytes();
    const Tensor scratch = full({bytes + 64}, 255, {.dtype = u8});
    plan->run(static_cast<std::byte*>(scratch.raw_data()), copy_on_host, [](const MatmulParams& tile) {
      CHECK(suits_tensor_cores(tile));
      tile.run(detail::Cpu{});
    });
    expect_exact(out, expected);
    CHECK(scratch.slice(0, bytes).to_vector<int>() == std::vector(64, 255));
  });
}

CPU_TEST("realignment: only a misaligned GEMM that repays the copies has it, in bounded memory") {
  // Only its address is looked at.
  alignas(16) static std::array<std::byte, 16> memory;
  const auto scratch_mib = [](int64_t m, int64_t n, int64_t k, std::string_view layouts, DType dtype = bf16,
                              const KernelOverride& forced = {}) {
    const auto dense = [](int64_t rows, int64_t columns, bool transposed) {
      return Matrices{memory.data(), 0, transposed ? rows : columns, transposed};
    };
    const MatmulParams gemm{dtype,
                            dtype,
                            dense(m, k, layouts[0] == 'T'),
                            dense(k, n, layouts[1] == 'T'),
                            nullptr,
                            memory.data(),
                            1,
                            m,
                            n,
                            k};
    const auto plan = Plan::of(gemm, forced);
    return plan ? static_cast<double>(plan->scratch_bytes()) / 0x1p20 : 0;
  };
  // A head of 50257 classes: forward, dgrad and wgrad. Its logits take 3141 MiB, and its weight 74.
  for (const double mib : {scratch_mib(32768, 50257, 768, "NT"), scratch_mib(32768, 768, 50257, "NN"),
                           scratch_mib(50257, 768, 32768, "TN")}) {
    CHECK((mib > 256 && mib < 512 + 80));
  }
  // For few tokens it stages their logits, and of the weight only the ragged end.
  CHECK(scratch_mib(128, 50257, 768, "NT") == doctest::Approx(12.4).epsilon(0.01));

  CHECK(scratch_mib(32768, 50264, 768, "NT") == 0);
  CHECK(scratch_mib(32767, 50264, 768, "NT") == 0);
  CHECK(scratch_mib(50264, 768, 32767, "TN") == 0);
  CHECK(scratch_mib(1, 50257, 768, "NT") == 0);
  CHECK(scratch_mib(32768, 50257, 16, "NT") == 0);
  CHECK(scratch_mib(32768, 50257, 768, "NT", f32) == 0);
  CHECK(scratch_mib(32768, 50257, 768, "NT", bf16, {.choice = KernelChoice::plain}) == 0);
}

GPU_TEST("matmul: realigned tiles make up the GEMM") {
  for_each_seed(100, [&] {
    const Case given = Case::any(device);
    const detail::Override forced(detail::kernel_override,
                                  {.choice = KernelChoice::tuned, .split = any_bool()});
    expect_exact(matmul(given.a, given.b), given.product());
    const Tensor addend = given.addend.select(0, 0);
    expect_exact(addmm(addend, given.a.select(0, 0), given.b.select(0, 0)),
                 given.product().select(0, 0) + addend.to(Device::cpu()).to(f64));
  });
}

GPU_TEST("linear: odd sizes that are realigned in several tiles equal cuBLAS's own results [slow]") {
  // Small integers, so that the order of the sums does not matter.
  const auto values = [&](const Shape& shape) {
    return randint(-1, 2, shape, {.dtype = i8, .device = device}).to(bf16);
  };
  for (const int64_t width : {512, 515}) {
    const Tensor x_values = values({7001, width});
    const Tensor weight_values = values({49155, width});
    const Tensor dy = values({7001, 49155});
    const auto results = [&](KernelChoice choice) {
      const detail::Override forced(detail::kernel_override.choice, choice);
      const Tensor x = leaf(x_values);
      const Tensor weight = leaf(weight_values);
      const Tensor y = linear(x, weight);
      y.backward(dy);
      return Tensors{y.detach(), x.grad(), weight.grad()};
    };
    const Tensors expected = results(KernelChoice::plain);
    const Tensors actual = results(KernelChoice::automatic);
    for (size_t i = 0; i < actual.size(); ++i) CHECK(sum(actual[i] != expected[i]).item<int64_t>() == 0);
  }
}

}  // namespace
}  // namespace backreel::testing
