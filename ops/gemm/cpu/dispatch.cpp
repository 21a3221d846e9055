#include "ops/gemm/cpu/plan.h"
#include "ops/gemm/gmm_params.h"
#include "ops/gemm/matmul_params.h"

// matmul and gmm on the CPU: one parallel region over the blocks of all their GEMMs. The kernel is
// gemm_simd.cpp.
namespace backreel::detail {
namespace {

void run_batch(const cpu::GemmBatch& batch) {
  const cpu::GemmPlan plan(batch);
  cpu::visit_vector_level([&](auto level) {
    cpu::share_tasks(plan.tasks(), plan.threads(), [&](cpu::Tasks& tasks) { gemm(level, plan, tasks); });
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
  const auto problem = [this](int64_t i, int64_t& /*rows_before*/) {
    return GemmProblem{i * a.batch_stride, i * b.batch_stride, i * m * n, m, n, k};
  };
  run_batch({dtype, out_dtype, a, b, addend, out, {}, batch, problem});
}

void GmmParams::run(Cpu /*cpu*/) const {
  const auto problem_of_group = [this](int64_t group, int64_t& rows_before) {
    const Range rows{rows_before, rows_before + groups.size(group)};
    rows_before = rows.end;
    return problem(group, rows);
  };
  run_batch({dtype, out_dtype, a, b, nullptr, out, activation, groups.count, problem_of_group});
}

}  // namespace backreel::detail
