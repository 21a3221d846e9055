#include <algorithm>
#include <array>

#include "core/cpu/parallel.h"
#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "ops/nearest/kmeans_seed_params.h"

namespace backreel::detail {
namespace {

// Each distance is one chain of additions, so several rows go at once.
constexpr int kRowsAtOnce = 4;

template <class T>
void weigh_tile(const SeedParams& params, int64_t centre, int64_t tile) {
  const WeightTree& tree = params.weights;
  const int64_t features = params.features;
  const T* y = static_cast<const T*>(params.centres) + (centre * features);
  const int64_t end = std::min((tile + 1) * WeightTree::kTileRows, tree.rows);
  for (int64_t first = tile * WeightTree::kTileRows; first < end; first += kRowsAtOnce) {
    std::array<const T*, kRowsAtOnce> rows{};
    for (int i = 0; i < kRowsAtOnce; ++i) {
      rows[i] = static_cast<const T*>(params.x) + (std::min(first + i, end - 1) * features);
    }
    std::array<double, kRowsAtOnce> distances{};
    for (int64_t feature = 0; feature < features; ++feature) {
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const double difference = convert<double>(rows[i][feature]) - convert<double>(y[feature]);
        distances[i] += difference * difference;
      }
    }
    for (int64_t row = first; row < std::min(first + kRowsAtOnce, end); ++row) {
      *tree.at(0, row) = std::min(params.weight_before(centre, row), distances[row - first]);
    }
  }
}

}  // namespace

void SeedParams::run(Cpu /*cpu*/) const {
  constexpr int kFanOut = WeightTree::kFanOut;
  const int64_t row_bytes = features * static_cast<int64_t>(element_size(dtype));
  for (int64_t centre = 0;; ++centre) {
    std::copy_n(static_cast<const char*>(x) + (weights.draw(fractions[centre]) * row_bytes), row_bytes,
                static_cast<char*>(centres) + (centre * row_bytes));
    if (centre + 1 == clusters) return;
    cpu::parallel_for_each(weights.tiles(), WeightTree::kTileRows * features, [&](int64_t tile) {
      visit_float(dtype, [&]<class T>() { weigh_tile<T>(*this, centre, tile); });
      for (int i = 0; i < kFanOut; ++i) weights.fill(1, (tile * kFanOut) + i);
      weights.fill(2, tile);
    });
    for (int level = WeightTree::kTileLevels; level < weights.levels; ++level) {
      for (int64_t node = 0; node < weights.size(level - 1) / kFanOut; ++node) weights.fill(level, node);
    }
  }
}

}  // namespace backreel::detail
