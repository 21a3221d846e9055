#pragma once

#include "ops/common/chain_rule.h"
#include "ops/common/row_params.h"
#include "ops/token_shift/token_shift_params.h"

// RowParams functors over the tokens. A neighbour's row is read again, from a cache.
namespace backreel::detail {

struct TokenMixInputs {
  DType dtype, weight_dtype;
  Sequences sequences;
  const void* x;
  const void* mu;

  // The row of the token that is `step` away, or zeros outside this one's sequence.
  template <class Group>
  BACKREEL_HOST_DEVICE auto neighbour(const Group& group, const void* matrix, int64_t token, int step) const {
    const Range range = sequences.range(sequences.sequence_of(token));
    const bool is_inside = token + step >= range.begin && token + step < range.end;
    return group.load_or_zeros(is_inside ? matrix : nullptr, token + step);
  }
};

struct TokenMix : TokenMixInputs {
  void* out;

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t token) const {
    const auto own = group.load(x, token);
    const auto mix = load_weight<T, Weight>(group, mu);
    const auto previous = neighbour(group, x, token, -1);
    group.store(out, token, [&](auto i) { return own[i] + (mix[i] * (previous[i] - own[i])); });

    if (sequences.boundaries.data == nullptr || !group.is_leader()) return;
    for (int64_t i = token; i <= sequences.count; i += sequences.tokens) sequences.check(i);
  }
};

struct TokenMixGradient : TokenMixInputs {
  const void* grad_output;
  void* grad_x;            // May be null.
  ColumnSums column_sums;  // The gradient of mu, for which alone x is needed.

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(Group& group, int64_t token) const {
    const auto dy = group.load(grad_output, token);
    const auto own = group.load_or_zeros(x, token);
    const auto mix = load_weight<T, Weight>(group, mu);
    const auto next = neighbour(group, grad_output, token, 1);
    const auto change_times = [&](auto i, auto factor) {
      return unless_zero(next[i] - dy[i], factor * (next[i] - dy[i]));
    };
    group.add_to_columns([&](auto i) { return change_times(i, own[i]); });
    if (grad_x == nullptr) return;
    group.store(grad_x, token, [&](auto i) { return dy[i] + change_times(i, mix[i]); });
  }
};

}  // namespace backreel::detail
