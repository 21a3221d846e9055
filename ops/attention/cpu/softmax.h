#pragma once

#include <limits>
#include <numbers>

#include "ops/attention/cpu/rows.h"

// The softmax's exponential, and its last step.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

template <class W>
constexpr W kMasked = -std::numeric_limits<W>::infinity();
// The max of no scores. It is finite, so that a masked score less it is not NaN.
template <class W>
constexpr W kNoMax = std::numeric_limits<W>::lowest();

// A row whose scores are all masked has no weights to divide.
template <class W>
W inverse_of(W sum) {
  return sum == 0 ? 0 : 1 / sum;
}

// exp(scale * (score - max)), for a score up to the max.
template <class W>
class Weight {
 public:
  explicit Weight(double scale) : rate_(static_cast<W>(scale * std::numbers::log2e)) {}

  [[gnu::always_inline]] Vector<W> operator()(Vector<W> score, Vector<W> max) const {
    using Bits = Vector<std::conditional_t<sizeof(W) == 4, uint32_t, uint64_t>>;
    const Vector<W> x = greater(broadcast(W{kCutoff}), (score - max) * rate_);  // NaN passes.
    const Vector<W> rounded = x + kRounder;
    const Vector<W> fraction = x - (rounded - kRounder);
    Vector<W> series = broadcast(kSeries[kDegree]);
#pragma GCC unroll 16
    for (int i = kDegree - 1; i >= 0; --i) series = multiply_add(series, fraction, broadcast(kSeries[i]));
    return series * Vector<W>(Bits(rounded) << kMantissaBits);
  }

 private:
  static constexpr int kMantissaBits = std::numeric_limits<W>::digits - 1;
  static constexpr int kDegree = sizeof(W) == 4 ? 6 : 13;
  // A weight goes straight to 0 this many binades above the subnormals, which are slow. That leaves room for
  // its products with small gradients. In f32 it is then 2^-80 of the largest weight.
  static constexpr int kHeadroom = 47;
  static constexpr int kCutoff = kHeadroom + 1 - std::numeric_limits<W>::max_exponent;
  // Adding it rounds x, and leaves x - kCutoff in the low bits: the exponent field of 2^(x - kHeadroom).
  static constexpr W kRounder = static_cast<W>((int64_t{3} << (kMantissaBits - 1)) - kCutoff);
  // Taylor's, of 2^(x + kHeadroom).
  static constexpr auto kSeries = [] {
    std::array<W, kDegree + 1> series{};
    double term = int64_t{1} << kHeadroom;
    for (int i = 0; i <= kDegree; ++i, term *= std::numbers::ln2 / i) series[i] = static_cast<W>(term);
    return series;
  }();

  W rate_;
};

// Takes each row's weighted sum of values over a task's keys, and writes the result.
template <class W>
class Results {
 public:
  Results(AttentionPlan& plan, RowAccess<W> access) : plan_(plan), access_(access) {}

  [[gnu::noinline]] void put(const AttentionTask& task, int64_t group, int64_t row, const W* values, W max,
                             W sum) const {
    if (task.splits == 1) return write(place_of_row(task, group, row), values, max, sum);
    W* partial = partial_of(task, task.split, group, row);
    std::copy_n(values, width_, partial);
    partial[width_] = max;
    partial[width_ + 1] = sum;
  }

  // Whichever split ends last merges them all, in order. `values` is room for a row.
  [[gnu::noinline]] void finish(const AttentionTask& task, W* values) const {
    if (task.splits == 1 || ++plan_.progress(task.index - task.split) < task.splits) return;
    for (int64_t group = task.groups.begin; group < task.groups.end; ++group) {
      for (int64_t row = task.rows.begin; row < task.rows.end; ++row) merge(task, group, row, values);
    }
  }

 private:
  W* partial_of(const AttentionTask& task, int64_t split, int64_t group, int64_t row) const {
    return plan_.partial<W>(task.index - task.split + split,
                            ((group - task.groups.begin) * task.rows.size()) + row - task.rows.begin);
  }

  void merge(const AttentionTask& task, int64_t group, int64_t row, W* values) const {
    W max = kNoMax<W>;
    for (int64_t i = 0; i < task.splits; ++i) max = greater(partial_of(task, i, group, row)[width_], max);
    W sum = 0;
    std::fill_n(values, width_, W{0});
    for (int64_t i = 0; i < task.splits; ++i) {
      const W* partial = partial_of(task, i, group, row);
      const W factor = weight_(broadcast(partial[width_]), broadcast(max))[0];
      add_row(values, partial, width_, factor);
      sum += factor * partial[width_ + 1];
    }
    write(place_of_row(task, group, row), values, max, sum);
  }

  void write(Place place, const W* values, W max, W sum) const {
    access_.write(params_.out, place, params_.value_width, values, inverse_of(sum));
    if (plan_.pass() == AttentionPass::forward && params_.statistics != nullptr) {
      statistics_at<W>(params_, place) = {max, sum};
    }
  }

  AttentionPlan& plan_;
  RowAccess<W> access_;
  const AttentionParams& params_ = plan_.params();
  int64_t width_ = padded(params_.value_width);
  Weight<W> weight_{params_.scale};
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
