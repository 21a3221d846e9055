#pragma once

#include <limits>

#include "convert.h"
#include "elementary.h"
#include "row_kernel.h"

namespace backreel::detail {

// What turns a row's scores into its softmax. Subtracting the peak keeps exp in range.
template <class W>
struct Normaliser {
  W peak, total;

  static constexpr W kInfinity = std::numeric_limits<W>::infinity();

  // A row that is all -inf gets an infinite total, and so probabilities of 0.
  template <class Team, class Row>
  static BACKREEL_HOST_DEVICE Normaliser of(const Team& team, const Row& scores) {
    const W highest = team.max([&](auto i) { return scores[i]; });
    const W peak = highest == -kInfinity ? 0 : highest;
    const auto weight = [&](auto i) { return elementary::exp_of_nonpositive(scores[i] - peak); };
    const auto total = static_cast<W>(team.sum(weight));
    return {peak, highest == -kInfinity ? total + kInfinity : total};
  }

  // Then the row's gradient is zero.
  BACKREEL_HOST_DEVICE bool is_all_masked() const { return total == kInfinity; }

  // These two return a function of the score.
  BACKREEL_HOST_DEVICE auto probability() const {
    return [top = peak, share = 1 / total](W score) {
      return elementary::exp_of_nonpositive(score - top) * share;
    };
  }
  BACKREEL_HOST_DEVICE auto log_probability() const {
    return [top = peak, log_total = elementary::log(total)](W score) { return score - top - log_total; };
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
    const auto normaliser = Normaliser<Wide<T>>::of(team, scores);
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
    const auto normaliser = Normaliser<Wide<T>>::of(team, scores);
    const auto probability = normaliser.probability();
    if (normaliser.is_all_masked()) {
      team.store(grad_input, row, [](auto /*i*/) { return Wide<T>{0}; });
    } else if (take_log) {
      const auto total = static_cast<Wide<T>>(team.sum([&](auto i) { return dy[i]; }));
      team.store(grad_input, row, [&](auto i) { return dy[i] - (probability(scores[i]) * total); });
    } else {
      const auto total =
          static_cast<Wide<T>>(team.sum([&](auto i) { return dy[i] * probability(scores[i]); }));
      team.store(grad_input, row, [&](auto i) { return probability(scores[i]) * (dy[i] - total); });
    }
  }
};

}  // namespace backreel::detail
