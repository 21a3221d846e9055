#pragma once

#include <vector>

#include "cpu/tasks.h"
#include "cpu/vector_level.h"
#include "kernel_choice.h"
#include "nearest_kernel.h"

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
  static constexpr int64_t kMostFilteredFeatures = 8192;

  explicit SearchPlan(const NearestKernel& kernel);

  const NearestKernel& kernel() const { return kernel_; }
  int64_t tasks() const { return tasks_in_part_ * parts_; }
  int threads() const { return threads_; }
  int64_t most_queries() const { return most_tasks_joined_ * kTaskQueries; }
  bool filters(const Search& search) const;
  bool may_fuse_products() const { return choice_ != KernelChoice::portable; }
  bool needs_distances() const { return kernel_.distances != nullptr || parts_ > 1; }

  // One thread's way through the plan.
  class Walk {
   public:
    Walk(const SearchPlan& plan, Tasks& tasks) : plan_(plan), tasks_(tasks) {}
    std::optional<Search> next();

   private:
    const SearchPlan& plan_;
    Tasks& tasks_;
    Range queries_{0, 0};  // Taken, and not yet handed out.
    int64_t part_ = 0;
  };

  // Threads may call it at once, for different queries or parts.
  void answer(const Search& search, int64_t query, Closest closest);
  void merge_parts() const;

 private:
  const NearestKernel& kernel_;
  KernelChoice choice_ = kernel_choice;  // The calling thread's.
  int64_t tasks_in_part_, most_tasks_joined_;
  int64_t parts_ = 1;
  int threads_ = 1;
  std::vector<Closest> by_part_;
};

void search(Portable, SearchPlan& plan, Tasks& tasks);
void search(Avx2, SearchPlan& plan, Tasks& tasks);
void search(Avx512, SearchPlan& plan, Tasks& tasks);

}  // namespace backreel::detail::cpu
