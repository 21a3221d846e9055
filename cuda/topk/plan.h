#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "kernel_choice.h"
#include "long_rows_plan.h"

// Which kernel takes a top-k search. No value in device memory has a say.
namespace backreel::detail::gpu::selection {

enum class TopKChoice { short_rows, long_rows, split_rows, plain, split_plain };

// What a test may set. A search that the kernel cannot take goes to the nearest that can.
struct TopKForcing {
  std::optional<TopKChoice> choice;
  bool misleading_sample = false;  // Sends every long row through its second read.
};
inline thread_local TopKForcing topk_forcing;

// The most that a warp holds in registers.
constexpr int64_t kLongestShortRow = 4096;
// So that a test need not make rows long enough for a split to pay.
constexpr int kLeastForcedPieces = 3;

struct TopKPlan {
  TopKChoice choice;
  LongRowsPlan long_rows = {};  // For split_rows too.
  int plain_pieces = 1;
};

// The blocks of a split row wait for each other, so all must run at once.
inline TopKPlan plan_plain_topk(const TopKKernel& kernel, const GpuTraits& gpu,
                                std::optional<TopKChoice> forced) {
  constexpr int64_t kShortestPiece = 8192;
  const int64_t useful = std::max<int64_t>(kernel.length / kShortestPiece,
                                           forced == TopKChoice::split_plain ? kLeastForcedPieces : 1);
  const int64_t pieces = std::min(useful, int64_t{2} * gpu.multiprocessors / kernel.rows());
  if (pieces < 2 || forced == TopKChoice::plain) return {TopKChoice::plain};
  return {.choice = TopKChoice::split_plain, .plain_pieces = static_cast<int>(pieces)};
}

inline TopKPlan plan_topk(const TopKKernel& kernel, const GpuTraits& gpu, KernelChoice kernels,
                          const TopKForcing& forcing) {
  using enum TopKChoice;
  const std::optional<TopKChoice> forced = kernels == KernelChoice::plain ? plain : forcing.choice;
  if (kernel.dtype == f64 || forced == plain || forced == split_plain) {
    return plan_plain_topk(kernel, gpu, forced);
  }
  if (kernel.length <= kLongestShortRow && forced.value_or(short_rows) == short_rows) return {short_rows};

  // Forced, the few rows of a test get the blocks that many would.
  const bool rows_may_be_few = forced != long_rows;
  std::optional<LongRowsPlan> plan = plan_long_rows(kernel, gpu, rows_may_be_few);
  if (!plan) return plan_plain_topk(kernel, gpu, forced);
  plan->misleading_sample = forcing.misleading_sample;
  if (rows_may_be_few) {
    plan = split(*plan, std::max(useful_pieces(*plan, kernel.length, gpu),
                                 forced == split_rows ? kLeastForcedPieces : 1));
  }
  return {plan->pieces > 1 ? split_rows : long_rows, *plan};
}

}  // namespace backreel::detail::gpu::selection
