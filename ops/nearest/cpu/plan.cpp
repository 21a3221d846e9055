#include "ops/nearest/cpu/plan.h"

#include <algorithm>

namespace backreel::detail::cpu {
namespace {

constexpr double kMinParallelWork = 1 << 17;
constexpr int64_t kMinPointsInPart = 1024;
constexpr int64_t kPackedQueryBytes = 1 << 20;
constexpr int64_t kMaxNeighboursInFlight = 1 << 18;
constexpr int64_t kMaxTasksJoined = 64;
// With fewer, neither a filter nor a part rules out enough.
constexpr int64_t kMinPointsPerNeighbour = 12;

// Below these, packing costs more than the filter saves.
constexpr int64_t kMinFilteredQueries = 6;
constexpr int64_t kMinFilteredPairs = 8192;

void write_answer(const NearestParams& params, int64_t query, std::span<const Neighbour> best) {
  for (int64_t rank = 0; rank < params.k; ++rank) {
    params.answer(query, rank, rank < std::ssize(best) ? best[rank] : Neighbour{});
  }
}

}  // namespace

SearchPlan::SearchPlan(const NearestParams& params)
    : params_(params),
      prepared_(static_cast<const PreparedHeader*>(params.prepared)),
      tasks_in_part_(divide_up(params.batch_x.rows, kTaskQueries)),
      max_tasks_joined_(std::clamp<int64_t>(
          std::min(kPackedQueryBytes / ((2 * params.features) + 2), kMaxNeighboursInFlight / params.k) /
              kTaskQueries,
          1, kMaxTasksJoined)) {
  if (prepared_ != nullptr && prepared_->level != vector_level()) prepared_ = nullptr;
  const int64_t points = params.batch_y.rows;
  const double pairs = static_cast<double>(params.batch_x.rows) * static_cast<double>(points);
  if (pairs * static_cast<double>(params.features + 1) >= kMinParallelWork) threads_ = available_threads();
  if (tasks_in_part_ < 4 * int64_t{threads_}) {
    parts_ = std::clamp<int64_t>(
        std::min(points / kMinPointsInPart, points / kMinPointsPerNeighbour / params.k), 1, threads_);
  }
  parts_ = std::max(parts_, divide_up(points, kMaxPointsInPart));
  if (parts_ > 1) by_part_.resize(params.batch_x.rows * parts_ * params.k);
}

bool SearchPlan::filters(const Search& search) const {
  const int64_t points = search.points.size();
  if (params_.direct || !can_filter(params_.features) || points == 0) return false;
  if (choice_ != KernelChoice::automatic) return choice_ != KernelChoice::plain;
  if (points < kMinFilteredPoints || points / kMinPointsPerNeighbour < params_.k) return false;
  const int64_t queries = search.queries_of_batch.size();
  return prepared_ != nullptr || (queries >= kMinFilteredQueries && queries >= kMinFilteredPairs / points);
}

void SearchPlan::for_each_search(Tasks& tasks, const std::function<void(const Search&)>& body) const {
  while (const std::optional<int64_t> task = tasks.next()) {
    const int64_t part = *task / tasks_in_part_;
    const int64_t first = *task % tasks_in_part_;
    const int64_t joined = 1 + tasks.take_following(std::min(max_tasks_joined_, tasks_in_part_ - first) - 1);
    const int64_t end = std::min(params_.batch_x.rows, (first + joined) * kTaskQueries);
    for (int64_t query = first * kTaskQueries; query < end;) {
      const Range batch = params_.batch_x.rows_with(params_.batch_x[query]);
      const Range all = params_.candidates(query);
      const int64_t share = round_up(divide_up(all.size(), parts_), kPointGroup);
      const Range points{all.clamp(all.begin + (part * share)), all.clamp(all.begin + ((part + 1) * share))};
      // A small batch has nothing for the last parts.
      if (points.size() > 0 || part == 0) body({{query, std::min(end, batch.end)}, points, batch, part});
      query = batch.end;
    }
  }
}

void SearchPlan::answer(const Search& search, int64_t query, std::span<const Neighbour> best) {
  if (parts_ == 1) return write_answer(params_, query, best);
  std::ranges::copy(best, by_part_.begin() + (((query * parts_) + search.part) * params_.k));
}

void SearchPlan::merge_parts() const {
  if (parts_ == 1) return;
  const int64_t count = parts_ * params_.k;
  BestNeighbours best;
  for (int64_t query = 0; query < params_.batch_x.rows; ++query) {
    best.reset(params_.k);
    for (int64_t i = 0; i < count; ++i) best.offer(by_part_[(query * count) + i]);
    write_answer(params_, query, best.sorted());
  }
}

}  // namespace backreel::detail::cpu
