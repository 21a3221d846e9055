#include <optional>

#include "ops/nearest/cpu/direct.h"
#include "ops/nearest/cpu/filter.h"
#include "ops/nearest/cpu/plan.h"

namespace backreel::detail::cpu {

void search(ThisLevel /*level*/, SearchPlan& plan, Tasks& tasks) {
  Scratch scratch;
  BACKREEL_LEVEL::DirectSearcher direct(plan, scratch);
  std::optional<BACKREEL_LEVEL::FilteredSearcher> filtered;
  const auto run = [&](const Search& next) {
    if (plan.filters(next)) {
      if (!filtered) filtered.emplace(plan, scratch);
      filtered->run(next, direct);
    } else {
      for (int64_t query = next.queries.begin; query < next.queries.end; ++query) direct.add(next, query);
    }
    direct.finish(next);
  };
  plan.for_each_search(tasks, std::cref(run));
}

}  // namespace backreel::detail::cpu
