#include "tools/check/bias.h"

#include <algorithm>
#include <cmath>

namespace checker {

std::optional<Bias> find_bias(const Tensor& actual, const Tensor& expected, const Tensor& scale,
                              br::DType rounded_to) {
  // Terms of random sign seldom add up to this many times their scale.
  constexpr double kOneSigned = 4;
  constexpr double kDeviations = 6;
  // An accumulator that truncates, as those of tensor cores do, has a bias of its own.
  constexpr double kMinBias = 1e-4;
  if (expected.dim() == 3) {
    for (std::int64_t i = 0; i < expected.size(0); ++i) {
      const auto bias = find_bias(actual.select(0, i), expected.select(0, i), scale.select(0, i), rounded_to);
      if (bias) return bias;
    }
    return std::nullopt;
  }

  const auto values = actual.to_vector<double>();
  const auto exact = expected.to_vector<double>();
  const auto rounded = expected.to(rounded_to).to_vector<double>();
  const auto scales = scale.to_vector<double>();
  std::vector<double> sums;
  double errors = 0;
  double squared_errors = 0;
  double terms = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const double error = (values[i] - rounded[i]) / exact[i];
    if (!(std::abs(exact[i]) > kOneSigned * scales[i]) || !std::isfinite(error)) continue;
    sums.push_back(exact[i]);
    errors += error;
    squared_errors += error * error;
    terms += (scales[i] / exact[i]) * (scales[i] / exact[i]);  // About one term's share.
  }
  if (sums.empty()) return std::nullopt;

  // Equal sums are rounded alike, so they count as one.
  const auto count = static_cast<double>(sums.size());
  std::ranges::sort(sums);
  const auto distinct = static_cast<double>(sums.size() - std::ranges::unique(sums).size());
  const double by_chance = kDeviations * std::sqrt(squared_errors / count / distinct);
  if (std::abs(errors / count) <= std::max({by_chance, terms / count / 4, kMinBias})) return std::nullopt;
  return Bias{std::ssize(sums), errors / count};
}

}  // namespace checker
