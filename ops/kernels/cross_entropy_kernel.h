#pragma once

#include "index_view.h"
#include "softmax_kernel.h"

namespace backreel::detail {

struct Targets : BoundedIndices {
  // As in PyTorch, a row with this target counts for nothing.
  static constexpr int64_t kIgnored = -100;

  BACKREEL_HOST_DEVICE int64_t operator[](int64_t row) const {
    return values[row] == kIgnored ? int64_t{kIgnored} : BoundedIndices::operator[](row);
  }
};

struct CrossEntropy {
  DType dtype;
  const void* logits;
  Targets targets;
  double* terms;  // [rows, 2]: the row's loss, and 1 if it counts.

  template <class T, class Team>
  BACKREEL_HOST_DEVICE void on_row(const Team& team, int64_t row) const {
    const RowSoftmax<T> softmax(team, static_cast<const T*>(logits) + (row * team.width));
    if (!team.is_leader()) return;
    const int64_t target = targets[row];
    const bool counts = target != Targets::kIgnored;
    terms[2 * row] = counts ? -softmax.log_probability(target) : 0;
    terms[(2 * row) + 1] = counts ? 1 : 0;
  }
};

struct CrossEntropyGradient {
  DType dtype;
  const void* logits;
  Targets targets;
  const double* scale;  // The loss's gradient over the number of rows that count.
  void* grad_logits;

  template <class T, class Team>
  BACKREEL_HOST_DEVICE void on_row(const Team& team, int64_t row) const {
    const RowSoftmax<T> softmax(team, static_cast<const T*>(logits) + (row * team.width));
    const int64_t target = targets[row];
    const auto weight = static_cast<Wide<T>>(*scale);
    T* grad = static_cast<T*>(grad_logits) + (row * team.width);
    team.for_each([&](int64_t i) {
      const Wide<T> excess = softmax.probability(i) - (i == target ? 1 : 0);
      grad[i] = convert<T>(target == Targets::kIgnored ? 0 : excess * weight);
    });
  }
};

}  // namespace backreel::detail
