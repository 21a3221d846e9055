#pragma once

#include <cmath>
#include <limits>

#include "core/kernels/convert.h"
#include "ops/common/elementary.h"
#include "ops/common/row_params.h"

namespace backreel::detail {

// What turns a row's scores into its softmax. Subtracting the maximum keeps exp in range.
template <class W>
struct Normaliser {
  W row_max, sum_exp;
  // Without the maximum's own term. Where one probability is near 1, it has the digits that sum_exp has lost.
  W sum_exp_minus_one;

  static constexpr W kInfinity = std::numeric_limits<W>::infinity();

  // A row that is all -inf gets an infinite sum, and so probabilities of 0. `precise` spends another pass to
  // make sum_exp_minus_one accurate.
  template <class Group, class Row>
  static BACKREEL_HOST_DEVICE Normaliser of(const Group& group, const Row& scores, bool precise) {
    const W found = group.max([&](auto i) { return scores[i]; });
    const W row_max = found == -kInfinity ? 0 : found;
    const W left_out = precise ? 1 : 0;
    const double exps = group.sum([&](auto i) {
      return elementary::exp_of_nonpositive(scores[i] - row_max) - (scores[i] == row_max ? left_out : 0);
    });
    const double ties = precise ? group.sum([&](auto i) { return scores[i] == row_max ? W{1} : W{0}; }) : 0;
    const double sum_exp_minus_one = exps + (found == -kInfinity ? kInfinity : ties - 1);
    return {row_max, static_cast<W>(sum_exp_minus_one + 1), static_cast<W>(sum_exp_minus_one)};
  }

  // Then the row's gradient is zero.
  BACKREEL_HOST_DEVICE bool is_all_masked() const { return sum_exp == kInfinity; }

  BACKREEL_HOST_DEVICE W one_minus_top_probability() const { return sum_exp_minus_one / sum_exp; }

  // These two return a function of the score.
  BACKREEL_HOST_DEVICE auto probability() const {
    return [top = row_max, scale = 1 / sum_exp](W score) {
      return elementary::exp_of_nonpositive(score - top) * scale;
    };
  }
  BACKREEL_HOST_DEVICE auto log_probability() const {
    return [top = row_max, log_sum = std::log1p(sum_exp_minus_one)](W x) { return x - top - log_sum; };
  }
};

struct Softmax {
  DType dtype;
  bool take_log;
  const void* in;
  void* out;

  template <class T, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t row) const {
    const auto scores = group.load(in, row);
    const auto normaliser = Normaliser<Wide<T>>::of(group, scores, take_log);
    const auto store = [&](const auto& f) { group.store(out, row, [&](auto i) { return f(scores[i]); }); };
    take_log ? store(normaliser.log_probability()) : store(normaliser.probability());
  }
};

// Recomputes the probabilities from the input: rounded to 16 bits, they are too coarse to subtract from 1.
struct SoftmaxGradient {
  DType dtype;
  bool take_log;
  const void* in;
  const void* grad_output;
  void* grad_input;

  template <class T, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t row) const {
    const auto scores = group.load(in, row);
    const auto dy = group.load(grad_output, row);
    const auto normaliser = Normaliser<Wide<T>>::of(group, scores, take_log);
    const auto probability = normaliser.probability();
    if (normaliser.is_all_masked()) {
      group.store(grad_input, row, [](auto /*i*/) { return Wide<T>{0}; });
    } else if (take_log) {
      const auto dy_sum = static_cast<Wide<T>>(group.sum([&](auto i) { return dy[i]; }));
      const Wide<T> one_minus_p = normaliser.one_minus_top_probability();
      group.store(grad_input, row, [&](auto i) {
        const Wide<T> p = probability(scores[i]);
        return scores[i] == normaliser.row_max ? (dy[i] * one_minus_p) - (p * (dy_sum - dy[i]))
                                               : dy[i] - (p * dy_sum);
      });
    } else {
      // Shifting dy changes nothing. Shifted by its value at the maximum, nothing cancels where p is near 1.
      const Wide<T> dy_top = group.max(
          [&](auto i) { return scores[i] == normaliser.row_max ? dy[i] : -Normaliser<Wide<T>>::kInfinity; });
      const auto dot =
          static_cast<Wide<T>>(group.sum([&](auto i) { return (dy[i] - dy_top) * probability(scores[i]); }));
      group.store(grad_input, row, [&](auto i) { return probability(scores[i]) * (dy[i] - dy_top - dot); });
    }
  }
};

}  // namespace backreel::detail
