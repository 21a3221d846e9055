#include <backreel/knn.h>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/nearest/search.h"

namespace backreel {

using namespace detail;

Knn knn(const Tensor& x, const Tensor& y, int64_t k, const KnnOptions& options) {
  static constexpr Checks check("knn");
  const Span span(check.op());
  notify_scalars(options.metric, options.exclude_self);
  return search_neighbours(check, x, y, {.k = k, .options = options});
}

KnnIndex::KnnIndex(const Tensor& y, Metric metric) : metric_(metric) {
  static constexpr Checks check("KnnIndex");
  const Span span(check.op());
  const int64_t features = feature_count(check, "y", y);
  points_ = copy_of(y);
  const auto allocate_prepared = [&](int64_t bytes) {
    prepared_ = allocate({bytes}, u8, y.device());
    return prepared_.raw_data();
  };
  launch(y.device(), PrepareParams{.dtype = y.dtype(),
                                   .y = points_.raw_data(),
                                   .points = y.size(0),
                                   .features = features,
                                   .metric = id_of(check, metric),
                                   .allocate = allocate_prepared});
}

Knn KnnIndex::search(const Tensor& x, int64_t k) const {
  static constexpr Checks check("KnnIndex::search");
  const Span span(check.op());
  return search_neighbours(check, x, points_,
                           {.k = k, .options = {.metric = metric_}, .prepared = prepared_});
}

}  // namespace backreel
