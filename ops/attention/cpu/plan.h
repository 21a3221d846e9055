#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "core/cpu/vector_level.h"
#include "core/cpu/workspace.h"
#include "ops/attention/attention_params.h"

namespace backreel::detail::cpu {

// A row is one query of one head. A group's rows are numbered by query and then by head, so that its heads
// share each tile of keys, and a block of rows spans few queries.
struct AttentionTask {
  int64_t index;
  AttentionProblem problem;
  int64_t heads_per_group;
  Range groups, rows, keys;
  int64_t split, splits;  // Consecutive tasks split the keys of the same rows.
  // The keys of the group's neighbouring blocks. Its tasks go from the last rows to the first.
  int64_t previous_keys_begin, next_keys_end;

  Range queries_of(Range some_rows) const {
    return {some_rows.begin / heads_per_group, divide_up(some_rows.end, heads_per_group)};
  }

  // Those of `among` that any of the rows sees.
  Range keys_of(Range some_rows, Range among) const {
    const Range seen = problem.keys_of(queries_of(some_rows));
    return {among.clamp(seen.begin), among.clamp(seen.end)};
  }
};

// The queries that see a key, and the keys that they see. No task touches the others.
Range live_queries(const AttentionProblem& problem);
Range live_keys(const AttentionProblem& problem);

enum class AttentionPass { forward, decode, backward };

// Cuts attention into tasks, by shapes and lengths alone, and holds what the threads share.
class AttentionPlan {
 public:
  static constexpr int64_t kRowStep = 48;  // Every level's panel divides it.
  static constexpr int64_t kTileKeys = 128;
  static constexpr int64_t kMaxDecodeRows = 16;  // Of one group.
  static constexpr int64_t kDecodeStep = 16;     // Keys that are read of one group before the next.

  AttentionPlan(const AttentionParams& params, AttentionPass pass);

  const AttentionParams& params() const { return params_; }
  AttentionPass pass() const { return pass_; }
  int64_t tasks() const { return first_tasks_.back(); }
  bool is_worth_threads() const { return is_worth_threads_; }
  int64_t max_rows() const { return max_rows_; }  // Of one group in a task.

  // Tasks are handed out in order, so one may wait for an earlier one, and the longest come first.
  std::optional<AttentionTask> next();

  // A counter for each task, which starts at 0.
  std::atomic<int64_t>& progress(int64_t task) { return progress_[task]; }

  // Where a split leaves a row's padded values and then its statistics. Rows count through the groups.
  template <class W>
  W* partial(int64_t task, int64_t row) const {
    return reinterpret_cast<W*>(partials_.get()) +
           (((task * task_groups_ * max_rows_) + row) * partial_width());
  }

 private:
  struct Cuts {
    Range rows, keys;
    int64_t blocks, split_keys, splits;
  };

  Cuts cuts_of(const AttentionProblem& problem) const;
  int64_t split_keys(int64_t keys) const;
  int64_t partial_width() const { return padded(params_.value_width) + 2; }

  const AttentionParams& params_;
  AttentionPass pass_;
  int64_t task_groups_, max_rows_;
  bool is_worth_threads_ = false;
  std::vector<int64_t> first_tasks_;  // Of each sequence.
  std::vector<std::atomic<int64_t>> progress_;
  std::unique_ptr<std::byte[]> partials_;  // NOLINT(modernize-avoid-c-arrays): a vector would be zeroed.
  std::atomic<int64_t> next_task_ = 0;
};

// With the running sums of dk and dv, in the wide type. They are dk and dv themselves if those have it.
struct AttentionGradients {
  Heads dy, dq, dk, dv, dk_sums, dv_sums;
};

// One thread's work. `gradients` is for the backward pass.
void attend(Portable, AttentionPlan& plan, const AttentionGradients& gradients);
void attend(Avx2, AttentionPlan& plan, const AttentionGradients& gradients);
void attend(Avx512, AttentionPlan& plan, const AttentionGradients& gradients);

}  // namespace backreel::detail::cpu
