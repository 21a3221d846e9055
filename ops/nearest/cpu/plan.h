#pragma once

#include <functional>
#include <vector>

#include "core/cpu/tasks.h"
#include "core/cpu/vector_level.h"
#include "ops/common/kernel_override.h"
#include "ops/nearest/cpu/best.h"

namespace backreel::detail::cpu {

// Some queries of one batch, and the points to compare them with.
struct Search {
  Range queries, points;
  Range queries_of_batch;
  int64_t part;
};

// Cuts a call into tasks by queries. Where those are too few for the threads, it also cuts each batch's
// points into parts.
class SearchPlan {
 public:
  static constexpr int64_t kTaskQueries = 48;
  static constexpr int64_t kMaxFilteredFeatures = 8192;

  explicit SearchPlan(const NearestParams& params);

  const NearestParams& params() const { return params_; }
  int64_t tasks() const { return tasks_in_part_ * parts_; }
  int threads() const { return threads_; }
  int64_t max_queries() const { return max_tasks_joined_ * kTaskQueries; }
  bool filters(const Search& search) const;
  bool may_use_vnni() const { return choice_ != KernelChoice::portable; }
  bool needs_distances() const { return params_.distances != nullptr || parts_ > 1; }

  // Calls `body` for each search of the tasks that one thread claims.
  void for_each_search(Tasks& tasks, const std::function<void(const Search&)>& body) const;

  // Threads may call it at once, for different queries or parts.
  void answer(const Search& search, int64_t query, std::span<const Neighbour> best);
  void merge_parts() const;

 private:
  const NearestParams& params_;
  KernelChoice choice_ = kernel_override.choice;  // The calling thread's.
  int64_t tasks_in_part_, max_tasks_joined_;
  int64_t parts_ = 1;
  int threads_ = 1;
  std::vector<Neighbour> by_part_;
};

void search(Portable, SearchPlan& plan, Tasks& tasks);
void search(Avx2, SearchPlan& plan, Tasks& tasks);
void search(Avx512, SearchPlan& plan, Tasks& tasks);

}  // namespace backreel::detail::cpu
