#include "ops/gemm/cpu/plan.h"
#include "ops/gemm/gmm_params.h"
#include "ops/gemm/matmul_params.h"

// matmul and gmm: one parallel region over the blocks of all their products.
namespace backreel::detail {
namespace {

void run_products(const cpu::Products& products) {
  const cpu::ProductPlan plan(products);
  cpu::visit_vector_level([&](auto level) {
    cpu::share_tasks(plan.tasks(), plan.threads(), [&](cpu::Tasks& tasks) { multiply(level, plan, tasks); });
  });
}

Matrices transposed(Matrices matrices) {
  matrices.column_major = !matrices.column_major;
  return matrices;
}

}  // namespace

void MatmulParams::run(Cpu /*cpu*/) const {
  // Lanes run along the output's rows, so a column is worked out as a row, which is stored the same way.
  if (n == 1 && m > 1) {
    return MatmulParams{dtype, out_dtype, transposed(b), transposed(a), addend, out, batch, n, m, k}.run(
        Cpu{});
  }
  const auto product = [this](int64_t i, int64_t& /*rows_before*/) {
    return Product{i * a.batch_stride, i * b.batch_stride, i * m * n, m, n, k};
  };
  run_products({dtype, out_dtype, a, b, addend, out, {}, batch, product});
}

void GmmParams::run(Cpu /*cpu*/) const {
  const auto product_of_group = [this](int64_t group, int64_t& rows_before) {
    const Range rows{rows_before, rows_before + groups.size(group)};
    rows_before = rows.end;
    return product(group, rows);
  };
  run_products({dtype, out_dtype, a, b, nullptr, out, finish, groups.count, product_of_group});
}

}  // namespace backreel::detail
