#pragma once

#include <cmath>

#include "convert.h"
#include "row_kernel.h"

namespace backreel::detail {

// A row's softmax. Subtracting the peak keeps exp in range.
template <class T>
class RowSoftmax {
 public:
  template <class Team>
  BACKREEL_HOST_DEVICE RowSoftmax(const Team& team, const T* row) : row_(row) {
    peak_ = team.max([&](int64_t i) { return widen(row[i]); });
    const double total = team.sum([&](int64_t i) { return std::exp(shifted(i)); });
    inverse_total_ = static_cast<Wide<T>>(1 / total);
    log_total_ = std::log(static_cast<Wide<T>>(total));
  }

  BACKREEL_HOST_DEVICE Wide<T> probability(int64_t i) const { return std::exp(shifted(i)) * inverse_total_; }
  BACKREEL_HOST_DEVICE Wide<T> log_probability(int64_t i) const { return shifted(i) - log_total_; }

 private:
  BACKREEL_HOST_DEVICE Wide<T> shifted(int64_t i) const { return widen(row_[i]) - peak_; }

  const T* row_;
  Wide<T> peak_{}, inverse_total_{}, log_total_{};
};

struct Softmax {
  DType dtype;
  bool take_log;
  const void* in;
  void* out;

  template <class T, class Team>
  BACKREEL_HOST_DEVICE void on_row(const Team& team, int64_t row) const {
    const RowSoftmax<T> softmax(team, static_cast<const T*>(in) + (row * team.width));
    T* y = static_cast<T*>(out) + (row * team.width);
    team.for_each([&](int64_t i) {
      y[i] = convert<T>(take_log ? softmax.log_probability(i) : softmax.probability(i));
    });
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
    const RowSoftmax<T> softmax(team, static_cast<const T*>(in) + (row * team.width));
    const T* dy = static_cast<const T*>(grad_output) + (row * team.width);
    T* dx = static_cast<T*>(grad_input) + (row * team.width);
    const auto total = static_cast<Wide<T>>(
        team.sum([&](int64_t i) { return widen(dy[i]) * (take_log ? 1 : softmax.probability(i)); }));
    team.for_each([&](int64_t i) {
      const Wide<T> probability = softmax.probability(i);
      dx[i] =
          convert<T>(take_log ? widen(dy[i]) - (probability * total) : probability * (widen(dy[i]) - total));
    });
  }
};

}  // namespace backreel::detail
