#include "ops/nearest/cpu/plan.h"

#include <algorithm>

namespace backreel::detail::cpu {
namespace {

constexpr double kMinParallelWork = 1 << 17;
constexpr int64_t kMinPointsInPart = 1024;
constexpr int64_t kPackedQueryBytes = 1 << 20;
constexpr int64_t kMaxTasksJoined = 64;

// Below these, packing costs more than the filter saves.
constexpr int64_t kMinFilteredQueries = 6;
constexpr int64_t kMinFilteredPoints = 64;
constexpr int64_t kMinFilteredPairs = 8192;

}  // namespace

SearchPlan::SearchPlan(const NearestParams& params)
    : params_(params),
      tasks_in_part_(divide_up(params.batch_x.rows, kTaskQueries)),
      max_tasks_joined_(std::clamp<int64_t>(kPackedQueryBytes / kTaskQueries / ((2 * params.features) + 2), 1,
                                            kMaxTasksJoined)) {
  const int64_t points = params.batch_y.rows;
  const double pairs = static_cast<double>(params.batch_x.rows) * static_cast<double>(points);
  if (pairs * static_cast<double>(params.features + 1) < kMinParallelWork) return;

  threads_ = available_threads();
  if (threads_ == 1 || tasks_in_part_ >= 4 * int64_t{threads_}) return;
  parts_ = std::clamp<int64_t>(points / kMinPointsInPart, 1, threads_);
  if (parts_ > 1) by_part_.resize(params.batch_x.rows * parts_);
}

bool SearchPlan::filters(const Search& search) const {
  if (params_.direct || params_.features == 0 || params_.features > kMaxFilteredFeatures) return false;
  if (choice_ != KernelChoice::automatic) return choice_ != KernelChoice::plain;
  const int64_t queries = search.queries_of_batch.size();
  const int64_t points = search.points.size();
  return queries >= kMinFilteredQueries && points >= kMinFilteredPoints &&
         queries >= kMinFilteredPairs / points;
}

std::optional<Search> SearchPlan::Cursor::next() {
  const NearestParams& params = plan_.params_;
  if (queries_.size() == 0) {
    const std::optional<int64_t> task = tasks_.next();
    if (!task) return std::nullopt;
    part_ = *task / plan_.tasks_in_part_;
    const int64_t first = *task % plan_.tasks_in_part_;
    const int64_t wanted = std::min(plan_.max_tasks_joined_, plan_.tasks_in_part_ - first);
    const int64_t end = first + 1 + tasks_.take_following(wanted - 1);
    queries_ = {first * kTaskQueries, std::min(params.batch_x.rows, end * kTaskQueries)};
  }
  const Range batch = params.batch_x.rows_with(params.batch_x[queries_.begin]);
  const Range queries{queries_.begin, std::min(queries_.end, batch.end)};
  queries_.begin = queries.end;
  const Range all = params.candidates(queries.begin);
  const int64_t share = divide_up(all.size(), plan_.parts_);
  const Range points{all.clamp(all.begin + (part_ * share)), all.clamp(all.begin + ((part_ + 1) * share))};
  return Search{queries, points, batch, part_};
}

void SearchPlan::answer(const Search& search, int64_t query, Closest closest) {
  if (parts_ == 1) return params_.answer(query, closest);
  by_part_[(search.part * params_.batch_x.rows) + query] = closest;
}

void SearchPlan::merge_parts() const {
  if (parts_ == 1) return;
  const int64_t queries = params_.batch_x.rows;
  for (int64_t query = 0; query < queries; ++query) {
    Closest closest;
    for (int64_t i = query; i < std::ssize(by_part_); i += queries) {
      closest.offer(by_part_[i].distance, by_part_[i].row);
    }
    params_.answer(query, closest);
  }
}

}  // namespace backreel::detail::cpu
