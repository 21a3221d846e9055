#include "ops/attention/cpu/plan.h"

#include <algorithm>

namespace backreel::detail::cpu {
namespace {

// Rows and keys are cut finer than is best for one thread, until there are about this many tasks.
constexpr int64_t kEnoughTasks = 32;
// The multiplications that repay a thread, or a split.
constexpr int64_t kMinWork = 1 << 17;

int64_t wide_bytes(const AttentionParams& params) { return params.dtype == DType::f64 ? 8 : 4; }

// A block pays once for each tile of keys that it copies, and its own rows should stay in L2.
int64_t block_rows(const AttentionParams& params) {
  constexpr int64_t kBlockBytes = 288 << 10;
  const int64_t fitting = kBlockBytes / ((params.width + params.value_width) * wide_bytes(params));
  const int64_t steps = std::min(fitting, params.rows() / kEnoughTasks) / AttentionPlan::kRowStep;
  return std::clamp<int64_t>(steps, 1, 12) * AttentionPlan::kRowStep;
}

}  // namespace

Range live_queries(const AttentionProblem& problem) {
  return problem.keys > 0 ? problem.queries_of({0, problem.keys}) : Range{problem.queries, problem.queries};
}

Range live_keys(const AttentionProblem& problem) {
  return problem.queries > 0 ? problem.keys_of({0, problem.queries}) : Range{0, 0};
}

AttentionPlan::AttentionPlan(const AttentionParams& params, AttentionPass pass)
    : params_(params),
      pass_(pass),
      task_groups_(pass == AttentionPass::decode ? params.groups : 1),
      max_rows_(std::min(block_rows(params), params.queries * params.heads_per_group())),
      first_tasks_(params.sequences.count + 1) {
  double scores = 0;
  bool has_splits = false;
  for (int64_t sequence = 0; sequence < params.sequences.count; ++sequence) {
    const Cuts cuts = cuts_of(params.problem(sequence));
    first_tasks_[sequence + 1] =
        first_tasks_[sequence] + (params.groups / task_groups_ * cuts.blocks * cuts.splits);
    scores += static_cast<double>(params.groups * cuts.rows.size()) * cuts.keys.size();
    has_splits |= cuts.splits > 1;
  }
  is_worth_threads_ = scores * (padded(params.width) + padded(params.value_width)) > 2 * kMinWork;
  progress_ = std::vector<std::atomic<int64_t>>(tasks());
  if (!has_splits) return;
  // NOLINTNEXTLINE(modernize-avoid-c-arrays)
  partials_ = std::make_unique_for_overwrite<std::byte[]>(tasks() * task_groups_ * max_rows_ *
                                                          partial_width() * wide_bytes(params));
}

int64_t AttentionPlan::split_keys(int64_t keys) const {
  constexpr int64_t kLongSplit = 512;  // Repays a block's merge, and bounds the scores that decoding holds.
  if (pass_ == AttentionPass::backward) return std::max<int64_t>(keys, 1);
  if (pass_ == AttentionPass::forward) {
    const int64_t splits = std::max<int64_t>(kEnoughTasks * kRowStep / params_.rows(), 1);
    return std::max(kLongSplit, round_up(divide_up(keys, splits), kTileKeys));
  }
  const int64_t key_work = params_.queries * params_.heads * (params_.width + params_.value_width);
  const int64_t wanted = std::max(kMinWork / key_work, keys / kEnoughTasks);
  return round_up(std::clamp(wanted, 4 * kDecodeStep, kLongSplit), kDecodeStep);
}

AttentionPlan::Cuts AttentionPlan::cuts_of(const AttentionProblem& problem) const {
  const Range queries = live_queries(problem);
  const Range rows{queries.begin * params_.heads_per_group(), queries.end * params_.heads_per_group()};
  const Range keys = live_keys(problem);
  const int64_t step = split_keys(keys.size());
  return {rows, keys, divide_up(rows.size(), max_rows_), step, divide_up(keys.size(), step)};
}

std::optional<AttentionTask> AttentionPlan::next() {
  const int64_t index = next_task_++;
  if (index >= tasks()) return std::nullopt;
  const int64_t sequence = std::ranges::upper_bound(first_tasks_, index) - first_tasks_.begin() - 1;
  const AttentionProblem problem = params_.problem(sequence);
  const Cuts cuts = cuts_of(problem);
  const int64_t within = index - first_tasks_[sequence];
  const int64_t split = within % cuts.splits;
  const int64_t block = cuts.blocks - 1 - (within / cuts.splits % cuts.blocks);
  const int64_t group = within / cuts.splits / cuts.blocks;

  const auto part = [](Range whole, int64_t step, int64_t i) {
    return Range{whole.begin + (i * step), whole.clamp(whole.begin + ((i + 1) * step))};
  };
  const auto rows_of = [&](int64_t i) { return part(cuts.rows, max_rows_, i); };
  AttentionTask task{index,
                     problem,
                     params_.heads_per_group(),
                     {group, group + task_groups_},
                     rows_of(block),
                     {},
                     split,
                     cuts.splits,
                     problem.keys,
                     0};
  task.keys = task.keys_of(task.rows, part(cuts.keys, cuts.split_keys, split));
  if (block + 1 < cuts.blocks) task.previous_keys_begin = task.keys_of(rows_of(block + 1), cuts.keys).begin;
  if (block > 0) task.next_keys_end = task.keys_of(rows_of(block - 1), cuts.keys).end;
  return task;
}

}  // namespace backreel::detail::cpu
