#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/runtime/gpu.h"
#include "cuda/topk/long_rows_plan.h"
#include "cuda/topk/sample.h"
#include "ops/common/kernel_override.h"

namespace backreel::detail::gpu::topk {

// Lets a test split rows that are too short for a split to pay.
constexpr int kMinForcedParts = 3;

// The launch configuration of the plain kernel. Each group of `parts` blocks takes one row after another.
struct PlainPlan {
  // Wide digits save a pass, but a shorter row does not repay clearing and scanning their histogram.
  static constexpr int64_t kMinWideLength = 4096;

  // A filter that keeps much of a window saves nothing.
  BACKREEL_HOST_DEVICE static bool filter_pays(int64_t window_size, int64_t k) {
    return window_size >= kMinWideLength && window_size >= 6 * k;
  }

  int64_t groups;
  int parts = 1;
  int64_t capacity = 0;  // Of each block's list of candidates. 0 for no filter.
  bool force_fallback = false;

  int64_t blocks() const { return groups * parts; }
};

// A split row needs a cooperative launch, so all blocks must be resident at once. Only those have lists.
inline PlainPlan plan_plain(const TopKParams& params, const GpuTraits& gpu, const KernelOverride& forced) {
  constexpr int64_t kMinPartLength = 8192;
  const bool is_forced = forced.choice == KernelChoice::plain;
  const int64_t resident = int64_t{2} * forced.multiprocessors.value_or(gpu.multiprocessors);
  const int64_t useful =
      std::max<int64_t>(params.length / kMinPartLength, forced.split == true ? kMinForcedParts : 1);
  const int64_t max_parts = forced.split.value_or(!is_forced) ? std::min(useful, resident) : 1;
  const auto parts_for = [&](int64_t groups) {
    return static_cast<int>(std::clamp<int64_t>(resident / groups, 1, max_parts));
  };
  const int parts = parts_for(params.rows());
  // Further passes over a short part take less time than the sample.
  const bool parts_are_short = !is_forced && params.length / parts < 2 * kMinPartLength;
  if (parts_are_short || !PlainPlan::filter_pays(params.length, params.k)) return {params.rows(), parts};

  // The more candidates a row has, the more blocks share it, so that fewer rows need memory at once.
  const int64_t candidates = Sample({0, params.length}, 0).max_passing(static_cast<int>(params.k));
  const int64_t slots =
      forced.chunk_bytes.value_or(LongRowsPlan::kMaxScratchBytes) / (element_size(params.dtype) + 4);
  const int64_t min_parts = divide_up(resident, std::clamp<int64_t>(slots / candidates, 1, resident));
  const int64_t turns = divide_up(params.rows(), resident / min_parts);
  PlainPlan plan{.groups = divide_up(params.rows(), turns), .force_fallback = forced.force_fallback};
  plan.parts = parts_for(plan.groups);
  // Any spare memory is for ties, and for rows whose best scores lie in a few parts.
  plan.capacity = std::clamp(slots / plan.blocks(), divide_up(candidates, plan.parts), 2 * candidates);
  return plan;
}

}  // namespace backreel::detail::gpu::topk
