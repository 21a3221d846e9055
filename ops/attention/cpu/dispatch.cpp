#include <algorithm>
#include <cstring>

#include "core/cpu/tasks.h"
#include "core/kernels/visit_dtype.h"
#include "ops/attention/cpu/plan.h"

// attention on the CPU: one parallel region over a plan's tasks. The kernels are in attention_simd.cpp.
namespace backreel::detail {
namespace {

using cpu::AttentionPass;

void run_pass(const AttentionParams& params, AttentionPass pass,
              const cpu::AttentionGradients& gradients = {}) {
  cpu::AttentionPlan plan(params, pass);
  const int threads = plan.is_worth_threads() ? cpu::available_threads() : 1;
  cpu::visit_vector_level([&](auto level) {
    cpu::share_tasks(plan.tasks(), threads, [&](cpu::Tasks& /*tasks*/) { attend(level, plan, gradients); });
  });
}

// Zeroes a sequence's tokens outside `live`.
void zero_outside(Range live, int64_t tokens, const AttentionProblem& problem, const Heads& x, int64_t heads,
                  int64_t width, DType dtype) {
  visit_float(dtype, [&]<class T>() {
    for (const Range dead : {Range{0, live.begin}, Range{live.end, tokens}}) {
      for (int64_t token = dead.begin; token < dead.end; ++token) {
        for (int64_t head = 0; head < heads; ++head) std::fill_n(problem.at<T>(x, token, head), width, T{});
      }
    }
  });
}

}  // namespace

void AttentionParams::run(Cpu /*cpu*/) const {
  const int64_t statistics_bytes = dtype == DType::f64 ? 16 : 8;
  if (statistics != nullptr) std::memset(statistics, 0, rows() * statistics_bytes);
  for (int64_t sequence = 0; sequence < sequences.count; ++sequence) {
    const AttentionProblem p = problem(sequence);
    zero_outside(cpu::live_queries(p), p.queries, p, out, heads, value_width, dtype);
  }
  // Decoding sums a score in another order than the backward pass, whose max must match to the last bit. So
  // the statistics always come from tiles, while the result does not depend on whether they are wanted.
  const bool decodes = queries * heads_per_group() <= cpu::AttentionPlan::kMaxDecodeRows;
  if (!decodes || statistics != nullptr) run_pass(*this, AttentionPass::forward);
  if (decodes) run_pass(*this, AttentionPass::decode);
}

void AttentionBackwardParams::run(Cpu /*cpu*/) const {
  const AttentionParams& f = forward;
  for (int64_t sequence = 0; sequence < f.sequences.count; ++sequence) {
    const AttentionProblem p = f.problem(sequence);
    const int64_t keys = f.stored_keys(p);
    zero_outside(cpu::live_queries(p), p.queries, p, dq, f.heads, f.width, f.dtype);
    zero_outside(cpu::live_keys(p), keys, p, dk, f.groups, f.width, f.dtype);
    zero_outside(cpu::live_keys(p), keys, p, dv, f.groups, f.value_width, f.dtype);
  }
  cpu::AttentionGradients gradients{dy, dq, dk, dv, dk, dv};
  std::unique_ptr<float[]> sums;  // NOLINT(modernize-avoid-c-arrays): a vector would be zeroed.
  if (element_size(f.dtype) < sizeof(float)) {
    const int64_t rows = f.batch * f.keys * f.groups;
    sums = std::make_unique_for_overwrite<float[]>(rows * (f.width + f.value_width));  // NOLINT(*-c-arrays)
    const auto dense = [&](float* data, int64_t width) {
      return Heads{data, f.keys * f.groups * width, f.groups * width, width};
    };
    gradients.dk_sums = dense(sums.get(), f.width);
    gradients.dv_sums = dense(sums.get() + (rows * f.width), f.value_width);
  }
  run_pass(f, AttentionPass::backward, gradients);
}

}  // namespace backreel::detail
