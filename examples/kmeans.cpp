// Lloyd's k-means with `nearest`, on points scattered around known centres.
#include <backreel/backreel.h>

#include <iostream>

namespace br = backreel;

namespace {

constexpr std::int64_t kPoints = 4000;
constexpr std::int64_t kClusters = 8;
constexpr std::int64_t kFeatures = 16;

// Each further centre is the point that is farthest from those chosen so far.
br::Tensor spread_out_centres(const br::Tensor& points) {
  br::Tensor centres = points.slice(0, 0, 1);
  while (centres.size(0) < kClusters) {
    const br::Tensor farthest = br::argmax(br::nearest_with_distances(points, centres).squared_distances);
    centres = br::cat({centres, br::index_select(points, 0, farthest)}, 0);
  }
  return centres;
}

// A centre that no point chose stays where it is.
br::Tensor move_to_means(const br::Tensor& centres, const br::Tensor& points) {
  const br::Tensor labels = br::nearest(points, centres);
  const br::Tensor sums = br::index_add(br::zeros_like(centres), 0, labels, points);
  const br::Tensor counts = br::index_add(br::zeros_like(centres), 0, labels, br::ones_like(points));
  return br::where(counts > 0, sums / counts, centres);
}

}  // namespace

int main() {
  const br::Options on_device{.device = br::Device::best()};
  const br::Tensor true_centres = 5 * br::randn({kClusters, kFeatures}, on_device);
  const br::Tensor points =
      br::index_select(true_centres, 0, br::randint(0, kClusters, {kPoints}, on_device)) +
      br::randn({kPoints, kFeatures}, on_device);

  br::Tensor centres = spread_out_centres(points);
  for (int round = 0; round < 10; ++round) centres = move_to_means(centres, points);

  // The mean of some 500 points of deviation 1 is off by about 0.045.
  br::CheckReport report;
  report.add("centres", br::index_select(centres, 0, br::nearest(true_centres, centres)), true_centres,
             {.atol = 0.2});
  std::cout << "k-means against the true centres, on " << on_device.device << '\n' << report;
  return report.passed() ? 0 : 1;
}
