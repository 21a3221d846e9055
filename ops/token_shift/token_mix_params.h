#pragma once

#include <array>

#include "ops/common/chain_rule.h"
#include "ops/common/row_params.h"
#include "ops/token_shift/token_shift_params.h"

namespace backreel::detail {

constexpr int kMaxMixes = 6;

struct TokenMixInputs {
  DType dtype, weight_dtype;
  Sequences sequences;
  int mixes;
  const void* x;
  const void* mu;     // [mixes, D]
  const void* cache;  // [sequences, D], or null for zeros.
};

// A RowParams functor over the tokens. A neighbour's row is read again, from L2. One mix takes fewer
// registers than a loop over them.
template <int MaxMixes>
struct TokenMix : TokenMixInputs {
  std::array<void*, MaxMixes> out;

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t token) const {
    const auto own = group.load(x, token);
    auto mix = load_weight<T, Weight>(group, mu);
    const int64_t sequence = sequences.sequence_of(token);
    const bool is_first = token <= sequences.range(sequence).begin;
    const auto previous = group.load_or_zeros(is_first ? cache : x, is_first ? sequence : token - 1);
    for (int m = 0; m < (MaxMixes == 1 ? 1 : mixes); ++m) {
      if (m > 0) mix = load_weight<T, Weight>(group, mu, m);
      group.store(out[m], token, [&](auto i) { return own[i] + (mix[i] * (previous[i] - own[i])); });
    }

    if (sequences.boundaries.data == nullptr || !group.is_leader()) return;
    for (int64_t i = token; i <= sequences.count; i += sequences.tokens) sequences.check(i);
  }
};

// Likewise, for one mix and no cache.
struct TokenMixGradient : TokenMixInputs {
  const void* grad_output;
  void* grad_x;            // May be null.
  ColumnSums column_sums;  // The gradient of mu, for which alone x is needed.

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(Group& group, int64_t token) const {
    const auto dy = group.load(grad_output, token);
    const auto own = group.load_or_zeros(x, token);
    const auto mix = load_weight<T, Weight>(group, mu);
    const bool has_next = token + 1 < sequences.range(sequences.sequence_of(token)).end;
    const auto next = group.load_or_zeros(has_next ? grad_output : nullptr, token + 1);
    const auto change_times = [&](auto i, auto factor) {
      return unless_zero(next[i] - dy[i], factor * (next[i] - dy[i]));
    };
    group.add_to_columns([&](auto i) { return change_times(i, own[i]); });
    if (grad_x == nullptr) return;
    group.store(grad_x, token, [&](auto i) { return dy[i] + change_times(i, mix[i]); });
  }
};

// The gradient of any mixes. Reading each dy twice would cost too much here, so the kernels walk back through
// runs of tokens and carry sum(mu * dy), which is what a token sends to the one before it:
//   dx[t] = sum(dy[t]) - sent[t] + sent[t + 1],  d_mu = the sum over t of dy[t] * (x[t - 1] - x[t]).
struct TokenMixesGradientParams : TokenMixInputs {
  int64_t width;
  std::array<const void*, kMaxMixes> grad_outputs;  // Null for zeros.
  void* grad_x;                                     // May be null.
  void* grad_cache;                                 // Likewise. The rows of empty sequences are not written.
  ColumnSums grad_mu;                               // For which alone x and cache are needed.

  template <class T>
  BACKREEL_HOST_DEVICE Wide<T> mu_at(int mix, int64_t column) const {
    const int64_t i = (mix * width) + column;
    return weight_dtype == dtype ? widen(static_cast<const T*>(mu)[i]) : static_cast<const float*>(mu)[i];
  }

  // From partial sums [runs, mixes, width].
  void reduce_runs(auto backend, DType sums_dtype, const void* sums, int64_t runs) const {
    const Sum sum{.dtype = sums_dtype, .in = sums, .out_dtype = grad_mu.dtype, .out = grad_mu.out};
    ReduceParams<Sum>{sum, 1, runs, mixes * width}.run(backend);
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
