// k-means on points scattered around known centres.
#include <backreel/backreel.h>

#include <iostream>

namespace br = backreel;

int main() {
  constexpr std::int64_t kPoints = 4000;
  constexpr std::int64_t kClusters = 8;
  constexpr std::int64_t kFeatures = 16;
  const br::Options on_device{.device = br::Device::best()};
  const br::Tensor true_centres = 10 * br::randn({kClusters, kFeatures}, on_device);
  const br::Tensor points =
      br::index_select(true_centres, 0, br::randint(0, kClusters, {kPoints}, on_device)) +
      br::randn({kPoints, kFeatures}, on_device);

  // One start can end in a local minimum, so keep the best of several.
  br::KMeans best = br::kmeans(points, kClusters);
  for (int start = 1; start < 8; ++start) {
    const br::KMeans next = br::kmeans(points, kClusters);
    if (next.inertia.item<double>() < best.inertia.item<double>()) best = next;
  }

  // The mean of some 500 points of deviation 1 is off by about 0.045.
  br::CheckReport report;
  report.add("centres", br::index_select(best.centres, 0, br::nearest(true_centres, best.centres)),
             true_centres, {.atol = 0.2});
  std::cout << "k-means against the true centres, on " << on_device.device << '\n' << report;
  return report.passed() ? 0 : 1;
}
