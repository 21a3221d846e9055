#pragma once

#include <cmath>
#include <limits>

#include "core/kernels/convert.h"
#include "ops/common/elementary.h"
#include "ops/common/row_params.h"

namespace backreel::detail {

// What turns a row's scores into its softmax. Subtracting the peak keeps exp in range.
template <class W>
struct Normaliser {
  W peak, total;
  // The total less the peak's own 1. In a confident row it has the digits that the total has lost.
  W rest;

  static constexpr W kInfinity = std::numeric_limits<W>::infinity();

  // A row that is all -inf gets an infinite total, and so probabilities of 0. A precise `rest` costs a pass.
  template <class Team, class Row>
  static BACKREEL_HOST_DEVICE Normaliser of(const Team& team, const Row& scores, bool needs_rest) {
    const W highest = team.max([&](auto i) { return scores[i]; });
    const W peak = highest == -kInfinity ? 0 : highest;
    const W apart = needs_rest ? 1 : 0;
    const double weights = team.sum([&](auto i) {
      return elementary::exp_of_nonpositive(scores[i] - peak) - (scores[i] == peak ? apart : 0);
    });
    const double peaks = needs_rest ? team.sum([&](auto i) { return scores[i] == peak ? W{1} : W{0}; }) : 0;
    const double rest = weights + (highest == -kInfinity ? kInfinity : peaks - 1);
    return {peak, static_cast<W>(rest + 1), static_cast<W>(rest)};
  }

  // Then the row's gradient is zero.
  BACKREEL_HOST_DEVICE bool is_all_masked() const { return total == kInfinity; }

  // 1 less the probability of a score at the peak.
  BACKREEL_HOST_DEVICE W doubt() const { return rest / total; }

  // These two return a function of the score.
  BACKREEL_HOST_DEVICE auto probability() const {
    return [top = peak, share = 1 / total](W score) {
      return elementary::exp_of_nonpositive(score - top) * share;
    };
  }
  BACKREEL_HOST_DEVICE auto log_probability() const {
    return [top = peak, log_total = std::log1p(rest)](W score) { return score - top - log_total; };
  }
};

struct Softmax {
  DType dtype;
  bool take_log;
  const void* in;
  void* out;

  template <class T, class Team>
  BACKREEL_HOST_DEVICE void on_row(const Team& team, int64_t row) const {
    const auto scores = team.load(in, row);
    const auto normaliser = Normaliser<Wide<T>>::of(team, scores, take_log);
    const auto store = [&](const auto& f) { team.store(out, row, [&](auto i) { return f(scores[i]); }); };
    take_log ? store(normaliser.log_probability()) : store(normaliser.probability());
  }
};

// From the input: a probability rounded to 16 bits is too coarse, since the gradient takes it from 1.
struct SoftmaxGradient {
  DType dtype;
  bool take_log;
  const void* in;
  const void* grad_output;
  void* grad_input;

  template <class T, class Team>
  BACKREEL_HOST_DEVICE void on_row(const Team& team, int64_t row) const {
    const auto scores = team.load(in, row);
    const auto dy = team.load(grad_output, row);
    const auto normaliser = Normaliser<Wide<T>>::of(team, scores, take_log);
    const auto probability = normaliser.probability();
    if (normaliser.is_all_masked()) {
      team.store(grad_input, row, [](auto /*i*/) { return Wide<T>{0}; });
    } else if (take_log) {
      const auto total = static_cast<Wide<T>>(team.sum([&](auto i) { return dy[i]; }));
      const Wide<T> doubt = normaliser.doubt();
      team.store(grad_input, row, [&](auto i) {
        const Wide<T> p = probability(scores[i]);
        return scores[i] == normaliser.peak ? (dy[i] * doubt) - (p * (total - dy[i])) : dy[i] - (p * total);
      });
    } else {
      // A constant in dy changes nothing. Without the peak's, nothing cancels where its probability is
      // near 1.
      const Wide<T> at_peak = team.max(
          [&](auto i) { return scores[i] == normaliser.peak ? dy[i] : -Normaliser<Wide<T>>::kInfinity; });
      const auto total =
          static_cast<Wide<T>>(team.sum([&](auto i) { return (dy[i] - at_peak) * probability(scores[i]); }));
      team.store(grad_input, row, [&](auto i) { return probability(scores[i]) * (dy[i] - at_peak - total); });
    }
  }
};

}  // namespace backreel::detail
