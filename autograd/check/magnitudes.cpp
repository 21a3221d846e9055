#include "autograd/check/magnitudes.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/tensor/pieces.h"
#include "core/util/message.h"

namespace backreel::detail {
namespace {

constexpr size_t kExponents = 2048;

// The sizes that share one binary exponent.
struct Binade {
  double count = 0;
  double smallest = std::numeric_limits<double>::infinity(), largest = 0;
};

struct Histogram {
  std::vector<Binade> binades = std::vector<Binade>(kExponents);
  double zeros = 0;
};

size_t exponent_of(double value) { return (std::bit_cast<uint64_t>(value) >> 52U) % kExponents; }

Histogram histogram_of(const Tensor& values) {
  Histogram histogram;
  for_each_piece({values}, int64_t{1} << 20, [&](const Tensors& chunks) {
    for (const double value : chunks[0].to_vector<double>()) {
      histogram.zeros += value == 0 ? 1 : 0;
      if (value == 0 || !std::isfinite(value)) continue;
      Binade& binade = histogram.binades[exponent_of(value)];
      binade = {binade.count + 1, std::min(binade.smallest, std::abs(value)),
                std::max(binade.largest, std::abs(value))};
    }
  });
  return histogram;
}

// It is 0 if there are no sizes.
double quantile_of(const std::vector<Binade>& binades, double quantile) {
  double rank = quantile * std::transform_reduce(binades.begin(), binades.end(), 0.0, std::plus(),
                                                 [](const Binade& binade) { return binade.count; });
  for (const Binade& binade : binades) {
    if (binade.count > rank) return std::lerp(binade.smallest, binade.largest, rank / binade.count);
    rank -= binade.count;
  }
  return 0;
}

// Sums whose terms cancel fill the range down to zero, so that each binade holds at most twice as many as the
// one below. What exceeds that is a mask, a constant or an outlier, and tells nothing of the others' terms.
std::vector<Binade> without_clusters(const std::vector<Binade>& binades) {
  std::vector<Binade> kept(kExponents);
  for (size_t i = 2; i < kExponents; ++i) {
    kept[i] = binades[i];
    kept[i].count = std::min({binades[i].count, 2 * binades[i - 1].count, 4 * binades[i - 2].count});
  }
  return kept;
}

double typical_of(const std::vector<Binade>& binades, double quantile) {
  const double of_spread_values = quantile_of(without_clusters(binades), quantile);
  if (of_spread_values > 0) return std::min(of_spread_values, quantile_of(binades, quantile));
  // Even the smallest cluster may be a mask beside zeros.
  return std::min(quantile_of(binades, 0), 1.0);
}

std::vector<double> largest_before_a_gap(const Histogram& histogram, double count) {
  std::vector<double> largest(kExponents);
  size_t next_filled = 0;
  for (size_t i = kExponents; i-- > 0;) {
    const Binade& binade = histogram.binades[i];
    // A lone value may lie far below the rest by chance.
    const size_t wide_gap = count + histogram.zeros > 1 ? 8 : 16;
    largest[i] = next_filled > i && next_filled - i < wide_gap ? largest[next_filled] : binade.largest;
    if (binade.count > 0) next_filled = i;
    count -= binade.count;
  }
  return largest;
}

}  // namespace

Magnitudes::Magnitudes(const Tensor& values, double quantile) {
  const Histogram histogram = histogram_of(values);
  double count = 0;
  for (const Binade& binade : histogram.binades) {
    count += binade.count;
    largest_ = std::max(largest_, binade.largest);
  }
  typical_ = typical_of(histogram.binades, quantile);
  largest_near_ = largest_before_a_gap(histogram, count);
}

void Magnitudes::raise_typical_to(double minimum) { typical_ = std::max(typical_, minimum); }

double Magnitudes::allowance(double fraction, double expected) const {
  const double size = std::abs(expected);
  const double largest_near = largest_near_[exponent_of(std::max(size, typical_))];
  return (fraction * size) + (fraction * typical_) + (std::min(fraction, 1e-4) / 128 * largest_near);
}

std::string Magnitudes::formula(double fraction) const {
  return message(fraction, " * (|expected| + the typical size of ", typical_, ")");
}

}  // namespace backreel::detail
