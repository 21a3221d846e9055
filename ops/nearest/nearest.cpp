#include <backreel/nearest.h>

#include "core/profiler/span.h"
#include "ops/nearest/search.h"

namespace backreel {

using namespace detail;

Tensor nearest(const Tensor& x, const Tensor& y, const Tensor& batch_x, const Tensor& batch_y,
               const NearestOptions& options) {
  static constexpr Checks check("nearest");
  const Span span(check.op());
  return search_neighbours(check, x, y,
                           {.options = {.batch_x = batch_x, .batch_y = batch_y, .direct = options.direct},
                            .with_distances = false})
      .indices;
}

Nearest nearest_with_distances(const Tensor& x, const Tensor& y, const Tensor& batch_x, const Tensor& batch_y,
                               const NearestOptions& options) {
  static constexpr Checks check("nearest_with_distances");
  const Span span(check.op());
  const Knn found = search_neighbours(
      check, x, y, {.options = {.batch_x = batch_x, .batch_y = batch_y, .direct = options.direct}});
  return {.squared_distances = found.distances, .indices = found.indices};
}

}  // namespace backreel
