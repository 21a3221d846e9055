#include <backreel/elementwise.h>
#include <backreel/kmeans.h>
#include <backreel/nearest.h>
#include <backreel/random.h>
#include <backreel/reductions.h>

#include <algorithm>
#include <cmath>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/runtime/capture.h"
#include "core/tensor/copy.h"
#include "core/tensor/storage_observer.h"
#include "core/tensor/tensor_impl.h"
#include "ops/nearest/kmeans_seed_params.h"
#include "ops/nearest/kmeans_step_params.h"
#include "ops/nearest/search.h"

namespace backreel {

using namespace detail;

namespace {

constexpr Checks kCheck("kmeans");

void check_values(std::string_view role, const Tensor& points) {
  // No sum of squared distances can then overflow f64.
  constexpr double kMaxMagnitude = 1e140;
  if (points.numel() == 0) return;
  for (const Tensor& extreme : {max(points), min(points)}) {
    const auto value = extreme.item<double>();
    kCheck.that(std::isfinite(value), role, " must be finite, but holds ", value);
    kCheck.that(std::abs(value) <= kMaxMagnitude, role,
                " must be at most 1e140 in magnitude, for its squared distances to be finite, but holds ",
                value);
  }
}

void seed_centres(const Tensor& x, const Tensor& centres) {
  const Tensor fractions = rand({centres.size(0)}, {.dtype = f64, .device = x.device()});
  WeightTree weights(x.size(0));
  const Tensor nodes = filled({weights.starts[weights.levels]}, f64, x.device(), 0);
  weights.nodes = nodes.data<double>();
  launch(x.device(), SeedParams{.dtype = x.dtype(),
                                .x = x.raw_data(),
                                .features = x.numel() / x.size(0),
                                .clusters = centres.size(0),
                                .fractions = fractions.data<double>(),
                                .weights = weights,
                                .centres = centres.raw_data()});
}

// Lloyd's steps, which change the centres in place. x is dense and not empty.
class Lloyd {
 public:
  Lloyd(const Tensor& x, const Tensor& centres)
      : x_(x),
        centres_(centres),
        features_(x.numel() / x.size(0)),
        rows_(allocate({x.size(0)}, i64, x.device())),
        starts_(allocate({centres.size(0) + 1}, i64, x.device())),
        sums_(allocate({x.size(0) / MeansParams::kRunLength, features_}, f64, x.device())),
        last_move_(filled({}, i64, x.device(), 0)) {}

  // Steps until one moves no centre, and then returns true, or until they have moved `max_moves` times.
  bool converge(int64_t max_moves) {
    while (moves_ < max_moves) {
      const int64_t last = moves_ + std::min(steps_between_waits(), max_moves - moves_);
      for (int64_t number = moves_ + 1; number <= last; ++number) step(number);
      moves_ = std::max(moves_, last_move_.item<int64_t>());
      if (moves_ < last) return true;
    }
    return false;
  }

  // After convergence, each empty cluster in turn takes the point that is farthest from any centre, while
  // some point is on none. Returns whether any did, which counts as one move.
  bool relocate_empty_clusters(Tensor distances) {
    const std::vector<int64_t> starts = starts_.to_vector<int64_t>();
    if (std::ranges::adjacent_find(starts) == starts.end()) return false;
    // Distances beyond the range of f32 would all look alike.
    const Tensor x = std::isnormal(max(distances).item<float>()) ? x_ : x_.to(f64);
    if (x.dtype() != x_.dtype()) distances = nearest_with_distances(x, centres_.to(f64)).squared_distances;
    bool relocated = false;
    for (int64_t cluster = 0; cluster < centres_.size(0); ++cluster) {
      if (starts[cluster] < starts[cluster + 1]) continue;
      const auto row = argmax(distances).item<int64_t>();
      if (distances.select(0, row).item<double>() == 0) break;
      copy_into(centres_.slice(0, cluster, cluster + 1), x_.slice(0, row, row + 1));
      distances = minimum(distances, nearest_with_distances(x, x.slice(0, row, row + 1)).squared_distances);
      relocated = true;
    }
    moves_ += relocated ? 1 : 0;
    last_packing_ = moves_ + 1;
    return relocated;
  }

 private:
  // A wait leaves the GPU idle until the next launch, so short steps share one. Steps past convergence change
  // nothing, and the limits keep them to a small part of the time.
  int64_t steps_between_waits() const {
    if (x_.device().is_cpu()) return 1;
    constexpr double kWorkPerWait = 3e11;  // Between one and two milliseconds on an H100.
    const double work = static_cast<double>(x_.size(0)) * static_cast<double>(features_ + 64) *
                        static_cast<double>(std::max<int64_t>(centres_.size(0), 256));
    return std::clamp(static_cast<int64_t>(kWorkPerWait / work), int64_t{1},
                      std::clamp<int64_t>(moves_, 4, 16));
  }

  void step(int64_t number) {
    const auto workspace = [this](int64_t bytes) {
      if (!workspace_.defined()) workspace_ = allocate({bytes}, u8, x_.device());
      return workspace_.raw_data();
    };
    const SearchSeries series{.workspace = workspace, .keeps_queries = number > last_packing_};
    const Tensor assignments =
        search_neighbours(kCheck, x_, centres_, {.with_distances = false, .series = &series}).indices;
    const MembersParams members{.points = x_.size(0),
                                .clusters = centres_.size(0),
                                .assignments = assignments.data<int64_t>(),
                                .rows = rows_.data<int64_t>(),
                                .starts = starts_.data<int64_t>()};
    launch(x_.device(), members);
    launch(x_.device(), MeansParams{.dtype = x_.dtype(),
                                    .x = x_.raw_data(),
                                    .features = features_,
                                    .members = members,
                                    .sums = sums_.data<double>(),
                                    .centres = centres_.raw_data(),
                                    .step = number,
                                    .last_move = last_move_.data<int64_t>()});
  }

  Tensor x_, centres_;
  int64_t features_;
  Tensor rows_, starts_, sums_, last_move_, workspace_;
  int64_t moves_ = 0;
  // The points are packed to suit the centres, which may leap in their first move and when they are
  // relocated.
  int64_t last_packing_ = 2;
};

// Returns the points' assignments and distances for the centres as it leaves them.
Nearest fit(const Tensor& x, const Tensor& centres, int64_t max_iterations) {
  if (x.numel() == 0 || max_iterations == 0) return nearest_with_distances(x, centres);
  Lloyd lloyd(x, centres);
  while (true) {
    const bool converged = lloyd.converge(max_iterations);
    Nearest found = nearest_with_distances(x, centres);
    if (!converged || !lloyd.relocate_empty_clusters(found.squared_distances)) return found;
  }
}

}  // namespace

KMeans kmeans(const Tensor& x, int64_t clusters, const KMeansOptions& options) {
  const Span span(kCheck.op());
  notify_scalars(clusters, options.max_iterations);
  const int64_t features = feature_count(kCheck, "x", x);
  refuse_waiting_in_capture(kCheck.op(), x.device());
  kCheck.that(clusters > 0, "clusters must be positive, but is ", clusters);
  kCheck.that(options.max_iterations >= 0, "max_iterations must not be negative, but is ",
              options.max_iterations);
  const Shape shape = x.dim() == 1 ? Shape{clusters} : Shape{clusters, features};
  kCheck.size(shape);
  const Tensor& given = options.centres;
  if (given.defined()) {
    kCheck.alike("x", x, "centres", given);
    kCheck.that(given.shape() == shape, "centres must be ", shape, " for ", clusters, " clusters of ",
                about(x), ", but is ", about(given));
    check_values("centres", given.detach());
  } else {
    kCheck.that(x.size(0) > 0, "x must have a row to draw centres from, but is ", about(x));
  }
  const Tensor points = dense(x.detach());
  check_values("x", points);

  const Tensor centres = given.defined() ? copy_of(given) : allocate(shape, x.dtype(), x.device());
  if (!given.defined() && features > 0) seed_centres(points, centres);
  const Nearest found = fit(points, centres, options.max_iterations);
  return {.centres = centres, .assignments = found.indices, .inertia = sum(found.squared_distances)};
}

}  // namespace backreel
