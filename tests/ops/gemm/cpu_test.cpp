#include <numeric>

#include "tests/ops/gemm/gmm_expectations.h"
#include "tests/support/cpu_testing.h"

// Cases aimed at the edges of the CPU's tiles, stretches and blocks.
namespace backreel::testing {
namespace {

CPU_TEST("gmm on the CPU: every count of rows in a tile, thin or not") {
  std::vector<int64_t> sizes(27);
  std::iota(sizes.begin(), sizes.end(), 0);
  with_each_vector_level([&] {
    for (const DType dtype : kFloats) expect_right_on_random_data(sizes, 19, 35, device, dtype);
  });
}

CPU_TEST("gmm on the CPU: K and N around a vector, a panel and a block [slow]") {
  constexpr std::array kEdges{1,  2,  3,  4,  5,   7,   8,   9,   15,  16, 17,
                              31, 32, 33, 48, 127, 129, 255, 256, 257, 513};
  with_each_vector_level([&] {
    for (const int64_t edge : kEdges) {
      expect_right_on_random_data({2, 49, 9}, edge, any_of(kEdges), device, any_of(kFloats));
      expect_right_on_random_data({1, edge}, any_of(kEdges), edge, device, any_of(kFloats));
    }
  });
}

CPU_TEST("gmm on the CPU: more rows than a block, and more columns than a thin block [slow]") {
  with_each_vector_level([&] {
    with_each_thread_count([&] {
      expect_right_on_random_data({1057, 2200}, 260, 20, device, any_of(kFloats));
      expect_right_on_random_data({8, 1, 3}, 40, 2100, device, any_of(kFloats));
    });
  });
}

CPU_TEST("gmm on the CPU: an output that is streamed past the cache [slow]") {
  with_each_vector_level([&] {
    // With the odd width, most rows are not aligned.
    for (const auto& [dtype, n] :
         {std::pair{f32, 1024}, {f32, 1031}, {bf16, 2048}, {f16, 2051}, {f64, 512}}) {
      const Tensor a = whole_numbers({8200, 1}, device, dtype);
      const Tensor b = whole_numbers({1, 1, n}, device, dtype);
      const Tensor differences = gmm(a, b, integers({8200}, device)) != a * b.select(0, 0);
      expect_values(sum(differences), {0});
    }
  });
}

CPU_TEST("matmul on the CPU: a few rows times a long b, whose columns do not fill the lanes [slow]") {
  with_each_vector_level([&] {
    for (const DType dtype : kFloats) {
      for (const int64_t rows : {1, 3, 11}) {
        const Tensor a = whole_numbers({rows, 4101}, device, dtype);
        const Tensor weight = whole_numbers({19, 4101}, device, dtype);
        const Tensor expected = sum(a.to(f64).unsqueeze(1) * weight.to(f64), -1).to(dtype);
        expect_exact(matmul(a, weight.transpose(0, 1)), expected);
        expect_exact(matmul(a, weight.transpose(0, 1).contiguous()), expected);
      }
    }
  });
}

void expect_independent_rows(const Tensor& a, const Tensor& b) {
  const int64_t m = a.size(0);
  const Tensor whole = matmul(a, b);
  for (const Tensor& same_b : {b, b.transpose(0, 1).contiguous().transpose(0, 1)}) {
    for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13}) {
      INFO(a.dtype(), ", ", rows, " rows, strides ", same_b.strides());
      expect_same_bits(matmul(a.slice(0, m - rows, m), same_b), whole.slice(0, m - rows, m));
    }
    const Tensor column_major_a = a.transpose(0, 1).contiguous().transpose(0, 1);
    expect_same_bits(matmul(column_major_a.slice(0, 0, 5), same_b), whole.slice(0, 0, 5));
    expect_same_bits(matmul(a.slice(0, 0, 2), same_b.slice(1, 0, 2)), whole.slice(0, 0, 2).slice(1, 0, 2));
    expect_same_bits(matmul(a, same_b.slice(1, 0, 1)), whole.slice(1, 0, 1));
  }
}

CPU_TEST("matmul on the CPU: a row's result does not depend on the rows beside it") {
  with_each_vector_level([&] {
    for (const DType dtype : kFloats) {
      // The terms cancel, which leaves the rounding errors. So the order of the sum shows even in 16 bits.
      const Tensor a = normal({14, 351}, device, dtype) * 64;
      const Tensor b = normal({351, 35}, device, dtype);
      expect_independent_rows(cat({a, a}, 1), cat({b, -b}, 0));
    }
    // A product that underflows is -0, and a kernel's padding would add +0 to it.
    expect_independent_rows(full({14, 3}, -1e-30), full({3, 35}, 1e-30));
  });
}

CPU_TEST("matmul on the CPU: a skinny GEMM has the same bits however threads share it [slow]") {
  with_each_vector_level([&] {
    for (const DType dtype : kFloats) {
      const Tensor a = normal({13, 1024}, device, dtype);
      const Tensor b = normal({1571, 1024}, device, dtype).transpose(0, 1);
      const Tensor whole = matmul(a, b);
      with_each_thread_count([&] { expect_same_bits(matmul(a.slice(0, 0, 2), b), whole.slice(0, 0, 2)); });
    }
  });
}

CPU_TEST("matmul on the CPU: results are rounded to 16 bits as a cast rounds them") {
  with_each_vector_level([&] {
    for (const DType dtype : {bf16, f16}) {
      // Any bits, so also NaN, overflow and subnormals.
      const Tensor a = any_bits({150, 1}, dtype);
      const Tensor b = any_bits({1, 150}, dtype);
      const Tensor products = a.to(f64) * b.to(f64);
      expect_exact(matmul(a, b), products.to(f32).to(dtype));
    }
  });
}

}  // namespace
}  // namespace backreel::testing
