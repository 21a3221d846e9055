#pragma once

#include <functional>
#include <vector>

#include "core/cpu/tasks.h"
#include "core/cpu/vector_level.h"
#include "ops/common/kernel_override.h"
#include "ops/nearest/cpu/best.h"
#include "ops/nearest/cpu/packed.h"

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
  static constexpr int64_t kMinFilteredPoints = 64;

  static bool can_filter(int64_t features) { return features > 0 && features <= 8192; }

  explicit SearchPlan(const NearestParams& params);

  const NearestParams& params() const { return params_; }
  int64_t tasks() const { return tasks_in_part_ * parts_; }
  int threads() const { return threads_; }
  int64_t max_queries() const { return std::min(max_tasks_joined_ * kTaskQueries, params_.batch_x.rows); }
  // As params().needed(), but within the points of a part.
  int64_t needed() const { return std::min({params_.needed(), params_.batch_y.rows, kMaxPointsInPart}); }
  // Null, or an index's packed points.
  const PreparedHeader* prepared() const { return prepared_; }
  bool filters(const Search& search) const;
  bool may_use_vnni() const { return choice_ != KernelChoice::portable; }
  bool needs_distances() const { return params_.distances != nullptr || parts_ > 1; }

  // Calls `body` for each search of the tasks that one thread claims.
  void for_each_search(Tasks& tasks, const std::function<void(const Search&)>& body) const;

  // Threads may call it at once, for different queries or parts.
  void answer(const Search& search, int64_t query, std::span<const Neighbour> best);
  void merge_parts() const;

 private:
  static constexpr int64_t kMaxPointsInPart = 1 << 30;  // A candidate numbers its point in 32 bits.

  const NearestParams& params_;
  KernelChoice choice_ = kernel_override.choice;  // The calling thread's.
  const PreparedHeader* prepared_;
  int64_t tasks_in_part_, max_tasks_joined_;
  int64_t parts_ = 1;
  int threads_ = 1;
  std::vector<Neighbour> by_part_;
};

void search(Portable, SearchPlan& plan, Tasks& tasks);
void search(Avx2, SearchPlan& plan, Tasks& tasks);
void search(Avx512, SearchPlan& plan, Tasks& tasks);

void prepare(Portable, const PrepareParams& params);
void prepare(Avx2, const PrepareParams& params);
void prepare(Avx512, const PrepareParams& params);

}  // namespace backreel::detail::cpu
