#include "core/kernels/visit_dtype.h"
#include "cuda/attention/launchers.h"
#include "cuda/primitives/multiprocessors.h"

namespace backreel::detail {
namespace {

using namespace gpu;

GpuTraits planned_gpu(Gpu device) {
  GpuTraits gpu = traits_of(device);
  if (!BACKREEL_WITH_SM90) gpu.compute_capability = 0;
  gpu.multiprocessors = planned_multiprocessors(device);
  gpu.shared_bytes_per_block = kernel_override.shared_bytes_per_block.value_or(gpu.shared_bytes_per_block);
  return gpu;
}

void launch_tiles(Gpu device, const AttentionParams& params, const ForwardPlan& plan) {
  if (!plan.shape) return launch_plain_attention(device, params, plan.schedule);
  visit_among<BFloat16, Half>(params.dtype, [&]<class T>() {
    if (!plan.is_hopper) return launch_portable_attention<T>(device, params, plan);
    if constexpr (BACKREEL_WITH_SM90) launch_hopper_attention<T>(device, params, plan);
  });
}

}  // namespace

void AttentionParams::run(Gpu device) const {
  ForwardPlan plan = plan_attention(*this, planned_gpu(device), kernel_override);
  ForwardSchedule& schedule = plan.schedule;
  if (schedule.splits == 1) return launch_tiles(device, *this, plan);

  const int64_t column_bytes = schedule.splits * rows() * (dtype == f64 ? 8 : 4);
  const Scratch<std::byte> partial_out(device, column_bytes * value_width);
  const Scratch<std::byte> partial_statistics(device, column_bytes * 2);
  schedule.partial_out = partial_out.data();
  schedule.partial_statistics = partial_statistics.data();
  launch_tiles(device, *this, plan);
  launch_merge_splits(device, *this, schedule);
}

void AttentionBackwardParams::run(Gpu device) const {
  const BackwardPlan plan = plan_attention_backward(forward, planned_gpu(device), kernel_override);
  if (!plan.shape) return launch_plain_attention_backward(device, *this, plan.key_tiles);

  const int64_t progress_count = plan.dq_parts * plan.key_tiles.count();
  const Scratch<RowState> rows(device, forward.rows());
  const Scratch<float> partial_dq(device,
                                  forward.keys > plan.key_tiles.tile_rows ? forward.rows() * plan.width : 0);
  const Scratch<unsigned> counters(device, 1 + progress_count);
  const BackwardWorkspace workspace{.row_count = forward.rows(),
                                    .rows = rows.data(),
                                    .dq = partial_dq.data(),
                                    .progress = counters.data() + 1,
                                    .progress_count = progress_count,
                                    .ticket = counters.data()};
  launch_prepare_backward(device, *this, workspace);
  visit_among<BFloat16, Half>(forward.dtype, [&]<class T>() {
    if (!plan.is_hopper) return launch_portable_attention_backward<T>(device, *this, plan, workspace);
    if constexpr (BACKREEL_WITH_SM90) launch_hopper_attention_backward<T>(device, *this, plan, workspace);
  });
}

}  // namespace backreel::detail
