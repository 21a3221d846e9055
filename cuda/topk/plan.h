#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "cuda/topk/long_rows_plan.h"
#include "ops/common/kernel_override.h"

// Which kernel takes a top-k search. No value in device memory has a say.
namespace backreel::detail::gpu::selection {

enum class TopKChoice { short_rows, long_rows, split_rows, plain, split_plain };

// The most that a warp holds in registers.
constexpr int64_t kLongestShortRow = 4096;
// So that a test need not make rows long enough for a split to pay.
constexpr int kMinForcedPieces = 3;

struct TopKPlan {
  TopKChoice choice;
  LongRowsPlan long_rows = {};  // For split_rows too.
  int plain_pieces = 1;
};

// The blocks of a split row wait for each other, so all must run at once.
inline TopKPlan plan_plain_topk(const TopKParams& params, const GpuTraits& gpu,
                                const KernelOverride& forced) {
  constexpr int64_t kShortestPiece = 8192;
  const int64_t useful =
      std::max<int64_t>(params.length / kShortestPiece, forced.split == true ? kMinForcedPieces : 1);
  const int64_t pieces = std::min(useful, int64_t{2} * gpu.multiprocessors / params.rows());
  const bool may_split = forced.split.value_or(forced.choice != KernelChoice::plain);
  if (pieces < 2 || !may_split) return {TopKChoice::plain};
  return {.choice = TopKChoice::split_plain, .plain_pieces = static_cast<int>(pieces)};
}

inline TopKPlan plan_topk(const TopKParams& params, const GpuTraits& gpu, const KernelOverride& forced) {
  using enum TopKChoice;
  if (params.dtype == f64 || forced.choice == KernelChoice::plain)
    return plan_plain_topk(params, gpu, forced);
  if (params.length <= kLongestShortRow && !forced.split.has_value()) return {short_rows};

  // Forced, the few rows of a test get the blocks that many would.
  const bool rows_may_be_few = forced.split != false;
  std::optional<LongRowsPlan> plan = plan_long_rows(params, gpu, rows_may_be_few);
  if (!plan) return plan_plain_topk(params, gpu, forced);
  plan->misleading_sample = forced.force_fallback;
  if (rows_may_be_few) {
    plan = split(*plan, std::max(useful_pieces(*plan, params.length, gpu),
                                 forced.split == true ? kMinForcedPieces : 1));
  }
  return {plan->pieces > 1 ? split_rows : long_rows, *plan};
}

}  // namespace backreel::detail::gpu::selection
