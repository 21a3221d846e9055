#include "core/kernels/visit_dtype.h"
#include "ops/attention/cpu/backward.h"
#include "ops/attention/cpu/decode.h"
#include "ops/attention/cpu/forward.h"
#include "ops/attention/cpu/sparse.h"

namespace backreel::detail::cpu {

void attend(ThisLevel /*level*/, AttentionPlan& plan, const AttentionGradients& gradients) {
  using namespace BACKREEL_LEVEL;
  // A worker has all its memory before it takes a task that another may wait for.
  const auto work = [&](auto&& worker) {
    while (const std::optional<AttentionTask> task = plan.next()) worker.run(*task);
  };
  visit_float(plan.params().dtype, [&]<class T>() {
    using W = Wide<T>;
    const RowAccess<W> access{read_row<T>, write_row<T>, sizeof(T)};
    switch (plan.pass()) {
      case AttentionPass::forward: return work(ForwardWorker<W>(plan, access));
      case AttentionPass::decode: return work(DecodeWorker<W>(plan, access, kSlabKernels<T>));
      case AttentionPass::backward: return work(BackwardWorker<W>(plan, access, gradients));
    }
  });
}

// In this file, so that it shares the compiled kernels of decoding.
void attend(ThisLevel /*level*/, const SparseTasks& tasks) {
  using namespace BACKREEL_LEVEL;
  visit_float(tasks.params.dtype,
              [&]<class T>() { SparseWorker<Wide<T>>(tasks, {read_row<T>, write_row<T>, sizeof(T)}).run(); });
}

}  // namespace backreel::detail::cpu
