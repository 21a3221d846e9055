#include <optional>

#include "core/cpu/parallel.h"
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

void prepare(ThisLevel /*level*/, const PrepareParams& params) {
  using BACKREEL_LEVEL::Packer;
  const int64_t features = params.features;
  const PreparedLayout layout(params.points, features);
  auto* bytes = static_cast<char*>(params.allocate(layout.end));
  const BACKREEL_LEVEL::PointCloud y(params.y, params.dtype, features);
  Scratch scratch;
  Packer chosen(params.metric, features, scratch);
  chosen.preprocess(y, {0, 0}, y, {0, params.points});
  new (bytes) PreparedHeader{.bound = chosen.bound(), .level = VectorLevel::BACKREEL_LEVEL};
  std::memcpy(bytes + layout.centre, chosen.centre(), features * sizeof(double));

  const PackedPoints<int32_t> packed{reinterpret_cast<int32_t*>(bytes + layout.panels),
                                     reinterpret_cast<int32_t*>(bytes + layout.copies)};
  parallel_for(params.points, BACKREEL_LEVEL::Blocking(features).chunk, [&](int64_t begin, int64_t end) {
    Scratch own;
    Packer packer(params.metric, features, own);
    packer.adopt(chosen.bound(), chosen.centre());
    packer.pack_points(y, {begin, end}, packed.from(begin, features));
  });
}

}  // namespace backreel::detail::cpu
