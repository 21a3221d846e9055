#include "core/kernels/visit_dtype.h"
#include "cuda/attention/launchers.h"

namespace backreel::detail {
namespace {

using namespace gpu;

GpuTraits planned_gpu(Gpu device) {
  GpuTraits gpu = traits_of(device);
  gpu.multiprocessors = kernel_override.multiprocessors.value_or(gpu.multiprocessors);
  gpu.shared_bytes_per_block = kernel_override.shared_bytes_per_block.value_or(gpu.shared_bytes_per_block);
  return gpu;
}

void launch_tiles(Gpu device, const AttentionParams& params, const ForwardPlan& plan) {
  if (!plan.shape) return launch_plain_attention(device, params, plan.schedule);
  visit_among<BFloat16, Half>(params.dtype,
                              [&]<class T>() { launch_portable_attention<T>(device, params, plan); });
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
  visit_among<BFloat16, Half>(forward.dtype,
                              [&]<class T>() { launch_portable_attention_backward<T>(device, *this, plan); });
}

}  // namespace backreel::detail
