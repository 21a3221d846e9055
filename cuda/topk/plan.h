#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "cuda/topk/long_rows_plan.h"
#include "cuda/topk/plain_plan.h"
#include "ops/common/kernel_override.h"

// Chooses the top-k kernel from shape and dtype alone, without reading device memory.
namespace backreel::detail::gpu::topk {

enum class TopKChoice { short_rows, long_rows, split_rows, plain, split_plain };

// What fits in a warp's registers.
constexpr int64_t kMaxShortRowLength = 4096;

struct TopKPlan {
  TopKChoice choice;
  LongRowsPlan long_rows = {};  // For split_rows too.
  PlainPlan plain = {};         // For split_plain too.
};

inline TopKPlan plan_plain_topk(const TopKParams& params, const GpuTraits& gpu,
                                const KernelOverride& forced) {
  const PlainPlan plan = plan_plain(params, gpu, forced);
  return {.choice = plan.parts > 1 ? TopKChoice::split_plain : TopKChoice::plain, .plain = plan};
}

inline TopKPlan plan_topk(const TopKParams& params, const GpuTraits& gpu, const KernelOverride& forced) {
  using enum TopKChoice;
  if (params.dtype == f64 || forced.choice == KernelChoice::plain) {
    return plan_plain_topk(params, gpu, forced);
  }
  if (params.length <= kMaxShortRowLength && !forced.split.has_value()) return {short_rows};

  // When a test forces whole rows, its few rows get the block size that many rows would.
  const bool rows_may_be_few = forced.split != false;
  std::optional<LongRowsPlan> plan = plan_long_rows(params, gpu, rows_may_be_few);
  if (!plan) return plan_plain_topk(params, gpu, forced);
  plan->force_fallback = forced.force_fallback;
  if (rows_may_be_few) {
    plan = split(
        *plan, std::max(useful_parts(*plan, params.length, gpu), forced.split == true ? kMinForcedParts : 1));
  }
  plan->max_sample_size = best_max_sample_size(*plan, params.length, gpu, rows_may_be_few);
  return {plan->parts > 1 ? split_rows : long_rows, *plan};
}

void launch_plain_topk(Gpu device, const TopKParams& params, const PlainPlan& plan);
void launch_short_rows_topk(Gpu device, const TopKParams& params);
void launch_long_rows_topk(Gpu device, const TopKParams& params, const LongRowsPlan& plan);

}  // namespace backreel::detail::gpu::topk
