#pragma once

#include <array>
#include <utility>

#include "ops/common/chain_rule.h"
#include "ops/common/row_params.h"
#include "ops/common/sequences.h"

// RowParams functors for up to `Count` mixes of each token with the one before it. A neighbour's row is read
// again, from the processor's cache.
namespace backreel::detail {

constexpr int kMaxMixes = 6;

// With several mixes a token is cut into `weight_rows` pieces, each a row, so that any width fits registers.
template <int Count>
struct TokenPieces {
  static constexpr int kSumSets = Count;
  int64_t weight_rows;
};
template <>
struct TokenPieces<1> {
  static constexpr int64_t weight_rows = 1;
};

template <int Count>
struct TokenMixInputs : TokenPieces<Count> {
  DType dtype, weight_dtype;
  Sequences sequences;
  int mixes;
  const void* x;
  const void* mu;     // [mixes, D]
  const void* cache;  // [sequences, D], or null for zeros.

  struct Place {
    int64_t token, piece, cache_row;
    bool has_previous, has_next;
  };

  BACKREEL_HOST_DEVICE Place place_of(int64_t row) const {
    const int64_t token = row / this->weight_rows;
    const int64_t piece = row - (token * this->weight_rows);
    const int64_t sequence = sequences.sequence_of(token);
    const Range range = sequences.range(sequence);
    return {token, piece, (sequence * this->weight_rows) + piece, token > range.begin, token + 1 < range.end};
  }

  // A mix beyond the last reads the last one's weights.
  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE auto load_mu(const Group& group, int mix, int64_t piece) const {
    const int kept = Count == 1 ? 0 : std::min(mix, mixes - 1);
    return load_weight<T, Weight>(group, mu, (kept * this->weight_rows) + piece);
  }
};

template <int Count>
struct TokenMix : TokenMixInputs<Count> {
  std::array<void*, Count> out;

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t row) const {
    const auto own = group.load(this->x, row);
    const auto place = this->place_of(row);
    const auto previous = group.load_or_zeros(place.has_previous ? this->x : this->cache,
                                              place.has_previous ? row - this->weight_rows : place.cache_row);
    for (int m = 0; m < (Count == 1 ? 1 : this->mixes); ++m) {
      const auto mix = this->template load_mu<T, Weight>(group, m, place.piece);
      group.store(out[m], row, [&](auto i) { return own[i] + (mix[i] * (previous[i] - own[i])); });
    }

    const Sequences& all = this->sequences;
    if (all.boundaries.data == nullptr || place.piece != 0 || !group.is_leader()) return;
    for (int64_t i = place.token; i <= all.count; i += all.tokens) all.check(i);
  }
};

template <int Count>
struct TokenMixGradient : TokenMixInputs<Count> {
  std::array<const void*, Count> grad_outputs;  // Of several, some may be null.
  void* grad_x;                                 // May be null.
  void* grad_cache;                             // Likewise. The rows of empty sequences are not written.
  ColumnSums column_sums;                       // The gradient of mu, for which alone x and cache are needed.

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(Group& group, int64_t row) const {
    differentiate<T, Weight>(group, row, std::make_integer_sequence<int, Count>{});
  }

  template <class T, class Weight, class Group, int... M>
  BACKREEL_HOST_DEVICE void differentiate(Group& group, int64_t row,
                                          std::integer_sequence<int, M...> /*mixes*/) const {
    const auto load_incoming = [&](const void* matrix) {
      if constexpr (Count == 1) {
        return group.load(matrix, row);
      } else {
        return group.load_or_zeros(matrix, row);
      }
    };
    const std::array dy{load_incoming(grad_outputs[M])...};
    const auto own = group.load_or_zeros(this->x, row);
    const auto place = this->place_of(row);
    const std::array mix{this->template load_mu<T, Weight>(group, M, place.piece)...};
    const std::array next{
        group.load_or_zeros(place.has_next ? grad_outputs[M] : nullptr, row + this->weight_rows)...};
    const auto change_times = [&](int m, auto i, auto factor) {
      return unless_zero(next[m][i] - dy[m][i], factor * (next[m][i] - dy[m][i]));
    };
    (group.add_to_columns([&](auto i) { return change_times(M, i, own[i]); }, M), ...);
    if (grad_x != nullptr) {
      group.store(grad_x, row, [&](auto i) { return (... + (dy[M][i] + change_times(M, i, mix[M][i]))); });
    }
    if (place.has_previous) return;

    const auto dy_times = [&](int m, auto i, auto factor) {
      return unless_zero(dy[m][i], factor * dy[m][i]);
    };
    if (grad_cache != nullptr) {
      group.store(grad_cache, place.cache_row, [&](auto i) { return (... + dy_times(M, i, mix[M][i])); });
    }
    if (this->cache == nullptr) return;
    const auto cached = group.load(this->cache, place.cache_row);
    (group.add_to_columns([&](auto i) { return dy_times(M, i, cached[i]); }, M), ...);
  }
};

}  // namespace backreel::detail
