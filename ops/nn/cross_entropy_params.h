#pragma once

#include "ops/common/index_view.h"
#include "ops/nn/softmax_params.h"

namespace backreel::detail {

struct Targets {
  // As in PyTorch, a row with this target is ignored.
  static constexpr int64_t kIgnored = -100;

  BoundedIndices classes;
  int64_t first = 0;  // The target of row 0, where the rows are a chunk of a batch.

  BACKREEL_HOST_DEVICE int64_t operator[](int64_t row) const {
    return classes.values[first + row] == kIgnored ? int64_t{kIgnored} : classes[first + row];
  }
};

struct CrossEntropy {
  DType dtype;
  const void* logits;
  Targets targets;
  double* terms;      // [rows, 2]: the row's loss, and 1 if it counts.
  void* normalisers;  // One for each row, which spares backward two reads of it.

  template <class T, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t row) const {
    const auto normaliser = Normaliser<Wide<T>>::of(group, group.load(logits, row), true);
    if (!group.is_leader()) return;
    const int64_t target = targets[row];
    const bool counts = target != Targets::kIgnored;
    const T* scores = static_cast<const T*>(logits) + (row * group.width);
    terms[2 * row] = counts ? -normaliser.log_probability()(widen(scores[target])) : 0;
    terms[(2 * row) + 1] = counts ? 1 : 0;
    static_cast<Normaliser<Wide<T>>*>(normalisers)[row] = normaliser;
  }
};

struct CrossEntropyGradient {
  DType dtype;
  const void* logits;
  Targets targets;
  const void* normalisers;
  const double* count;       // What a mean was divided by, or null.
  const void* grad_loss;     // Widened.
  int64_t grad_loss_stride;  // 0 where all rows share one.
  void* grad_logits;         // May be the logits: a thread uses only those that it goes on to replace.

  template <class T, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t row) const {
    const auto scores = group.load(logits, row);
    const auto normaliser = static_cast<const Normaliser<Wide<T>>*>(normalisers)[row];
    const auto probability = normaliser.probability();
    const Wide<T> grad = static_cast<const Wide<T>*>(grad_loss)[row * grad_loss_stride];
    const auto weight = static_cast<Wide<T>>(grad / (count != nullptr ? *count : 1));
    const int64_t target = targets[row];
    const bool counts = target != Targets::kIgnored && weight != 0 && !normaliser.is_all_masked();
    // Where p is near 1, computing 1 - p directly would cancel.
    const Wide<T> at_target = counts ? widen(static_cast<const T*>(logits)[(row * group.width) + target]) : 0;
    const Wide<T> one_minus_p =
        at_target == normaliser.row_max ? normaliser.one_minus_top_probability() : 1 - probability(at_target);
    group.store(grad_logits, row, [&](auto i) {
      const Wide<T> p = probability(scores[i]);
      const Wide<T> grad_logit = int64_t{i} == target ? -one_minus_p : p;
      return counts ? grad_logit * weight : 0;
    });
  }
};

}  // namespace backreel::detail
