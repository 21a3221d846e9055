#include "ops/gemm/cpu/plan.h"

#include <algorithm>
#include <numeric>

namespace backreel::detail::cpu {
namespace {

// Less work than this is done before other threads would have started.
constexpr double kMinParallelCost = 1 << 19;
// An element of an operand or of the output costs about as much as this many multiplications.
constexpr double kElementCost = 8;
// Long streams start seldom, but leave other threads less to steal.
constexpr int64_t kSkinnyBlockElements = 1 << 18;
constexpr int64_t kMinTasksPerThread = 2;
constexpr int64_t kStreamedBytes = int64_t{32} << 20;

// A packed block of b takes up to this much of L2. Processors with AVX-512 have twice as much or more.
int64_t max_packed_bytes() { return (vector_level() == VectorLevel::avx512 ? 384 : 256) << 10; }

}  // namespace

GemmPlan::GemmPlan(const GemmBatch& batch)
    : batch_(batch),
      max_columns_(kMaxColumnBytes / (batch.dtype == f64 ? 8 : 4)),
      packed_elements_(max_packed_bytes() / (batch.dtype == f64 ? 8 : 4)) {
  double cost = 0;
  int64_t out_elements = 0;
  int64_t gemms = 0;
  bool are_all_skinny = true;
  for (int64_t i = 0, rows_before = 0; i < batch.count; ++i) {
    const GemmProblem problem = batch.problem(i, rows_before);
    if (problem.m == 0) continue;
    const auto out = static_cast<double>(problem.m * problem.n);
    const auto k = static_cast<double>(problem.k);
    cost += (out * k) + (kElementCost * (out + (k * static_cast<double>(problem.m + problem.n))));
    out_elements += problem.m * problem.n;
    tasks_ += tasks_of(problem);
    ++gemms;
    are_all_skinny = are_all_skinny && is_skinny(problem);
  }
  is_non_temporal_ =
      batch.addend == nullptr && out_elements * element_size(batch.out_dtype) >= kStreamedBytes;
  if (cost < kMinParallelCost) return;

  threads_ = available_threads();
  if (gemms < kMinTasksPerThread * threads_) {
    skinny_parts_ = threads_ / std::gcd(threads_, gemms);
    tasks_ = count_tasks();
  }
  if (are_all_skinny) return;
  while (threads_ > 1 && tasks_ < kMinTasksPerThread * threads_ && max_columns_ > kColumnStep) {
    max_columns_ /= 2;
    tasks_ = count_tasks();
  }
}

// The width of a GEMM's blocks, which are about equal.
int64_t GemmPlan::columns_of(const GemmProblem& problem) const {
  const int64_t packed_columns = packed_elements_ / std::clamp<int64_t>(problem.k, 1, kBlockK);
  int64_t blocks = divide_up(problem.n, std::min(max_columns_, packed_columns / kColumnStep * kColumnStep));
  if (is_skinny(problem)) {
    // It is bound by memory, which is quickest when read contiguously.
    int64_t max_columns = kMaxSkinnyColumns;
    if (batch_.b.column_major) {
      max_columns = std::clamp(kSkinnyBlockElements / (problem.k + 1), kColumnStep, max_columns);
    }
    blocks = divide_up(problem.n, max_columns * skinny_parts_) * skinny_parts_;
  }
  return round_up(divide_up(problem.n, blocks), kColumnStep);
}

int64_t GemmPlan::tasks_of(const GemmProblem& problem) const {
  if (problem.m == 0 || problem.n == 0) return 0;
  return divide_up(problem.m, kTaskRows) * divide_up(problem.n, columns_of(problem));
}

int64_t GemmPlan::count_tasks() const {
  int64_t count = 0;
  for (int64_t i = 0, rows_before = 0; i < batch_.count; ++i) {
    count += tasks_of(batch_.problem(i, rows_before));
  }
  return count;
}

Block GemmPlan::Cursor::block_of(int64_t task) {
  if (task < place_.tasks.begin) place_ = {};
  while (task >= place_.tasks.end) {
    place_.problem = plan_.batch_.problem(place_.next_index++, place_.rows_before);
    place_.tasks = {place_.tasks.end, place_.tasks.end + plan_.tasks_of(place_.problem)};
  }
  const GemmProblem& problem = place_.problem;
  const int64_t tasks_down = divide_up(problem.m, kTaskRows);
  const int64_t width = plan_.columns_of(problem);
  const int64_t row = (task - place_.tasks.begin) % tasks_down * kTaskRows;
  const int64_t column = (task - place_.tasks.begin) / tasks_down * width;
  return {
      problem, {row, std::min(problem.m, row + kTaskRows)}, {column, std::min(problem.n, column + width)}};
}

std::optional<Block> GemmPlan::Cursor::next() {
  const std::optional<int64_t> task = tasks_.next();
  if (!task) return std::nullopt;
  Block block = block_of(*task);
  // A tall column is cut into equal parts, since each part packs b again.
  const int64_t rows_left = block.problem.m - block.rows.begin;
  const int64_t wanted = divide_up(divide_up(rows_left, divide_up(rows_left, kMaxRows)), kTaskRows) - 1;
  const int64_t joined = wanted > 0 ? tasks_.take_following(wanted) : 0;
  block.rows.end = std::min(block.problem.m, block.rows.end + (joined * kTaskRows));
  following_task_ = *task + joined + 1;
  return block;
}

std::optional<Block> GemmPlan::Cursor::upcoming() {
  if (following_task_ == plan_.tasks_) return std::nullopt;
  return block_of(following_task_);
}

}  // namespace backreel::detail::cpu
