#pragma once

#include <cmath>

#include "convert.h"
#include "row_kernel.h"

namespace backreel::detail {

struct RmsNormInputs {
  DType dtype;
  const void* x;
  const void* gain;
  double eps;

  // Squares are taken in f64, where no f32 or bf16 value overflows.
  template <class Team, class T>
  BACKREEL_HOST_DEVICE Wide<T> inverse_rms(const Team& team, const T* row) const {
    const double squares =
        team.sum([&](int64_t i) { return convert<double>(row[i]) * convert<double>(row[i]); });
    return static_cast<Wide<T>>(1 / std::sqrt((squares / static_cast<double>(team.width)) + eps));
  }
};

struct RmsNorm : RmsNormInputs {
  void* out;

  template <class T, class Team>
  BACKREEL_HOST_DEVICE void on_row(const Team& team, int64_t row) const {
    const T* in = static_cast<const T*>(x) + (row * team.width);
    const T* gains = static_cast<const T*>(gain);
    T* y = static_cast<T*>(out) + (row * team.width);
    const Wide<T> scale = inverse_rms(team, in);
    team.for_each([&](int64_t i) { y[i] = convert<T>(widen(in[i]) * scale * widen(gains[i])); });
  }
};

struct RmsNormGradient : RmsNormInputs {
  const void* grad_output;
  // Either may be null.
  void* grad_x;
  void* gain_terms;  // Widened and shaped like x. Their sum over the rows is the gain's gradient.

  template <class T, class Team>
  BACKREEL_HOST_DEVICE void on_row(const Team& team, int64_t row) const {
    const int64_t start = row * team.width;
    const T* in = static_cast<const T*>(x) + start;
    const T* dy = static_cast<const T*>(grad_output) + start;
    const Wide<T> scale = inverse_rms(team, in);
    const auto normed = [&](int64_t i) { return widen(in[i]) * scale; };
    const auto grad_normed = [&](int64_t i) { return widen(dy[i]) * widen(static_cast<const T*>(gain)[i]); };

    if (gain_terms != nullptr) {
      Wide<T>* terms = static_cast<Wide<T>*>(gain_terms) + start;
      team.for_each([&](int64_t i) { terms[i] = widen(dy[i]) * normed(i); });
    }
    if (grad_x == nullptr) return;
    const double dot = team.sum([&](int64_t i) { return grad_normed(i) * normed(i); });
    const auto along = static_cast<Wide<T>>(dot / static_cast<double>(team.width));
    T* dx = static_cast<T*>(grad_x) + start;
    team.for_each([&](int64_t i) { dx[i] = convert<T>(scale * (grad_normed(i) - (normed(i) * along))); });
  }
};

}  // namespace backreel::detail
