#pragma once

#include <backreel/dtype.h>

#include <algorithm>

#include "ops/common/heads.h"
#include "ops/common/sequences.h"

namespace backreel::detail {

// One sequence, and its mask: query i sees key j if j - i lies in `diagonals`. Both count from the
// sequence's start, which is token `start` of row `batch` in q, k and v alike.
struct AttentionProblem {
  int64_t batch, start;
  int64_t queries, keys;
  Range diagonals;

  template <class T>
  BACKREEL_HOST_DEVICE T* at(const Heads& x, int64_t token, int64_t head) const {
    return x.at<T>(batch, start + token, head);
  }

  BACKREEL_HOST_DEVICE bool sees(int64_t query, int64_t key) const {
    return key < keys && key - query >= diagonals.begin && key - query < diagonals.end;
  }

  // The keys that any of these queries see, and the reverse. The argument is not empty, but the result may
  // be.
  BACKREEL_HOST_DEVICE Range keys_of(Range query) const {
    const Range all{0, keys};
    return {all.clamp(query.begin + diagonals.begin), all.clamp(query.end - 1 + diagonals.end)};
  }
  BACKREEL_HOST_DEVICE Range queries_of(Range key) const {
    if (key.begin >= keys) return {0, 0};
    const Range all{0, queries};
    return {all.clamp(key.begin + 1 - diagonals.end), all.clamp(std::min(key.end, keys) - diagonals.begin)};
  }

  // The keys that each of these queries sees. Its size may be negative.
  BACKREEL_HOST_DEVICE Range keys_of_all(Range query) const {
    const Range all{0, keys};
    return {all.clamp(query.end - 1 + diagonals.begin), all.clamp(query.begin + diagonals.end)};
  }

  // The queries that see each of these keys. Its size may be negative.
  BACKREEL_HOST_DEVICE Range queries_of_all(Range key) const {
    if (key.end > keys) return {0, 0};
    const Range all{0, queries};
    return {all.clamp(key.end - diagonals.end), all.clamp(key.begin + 1 - diagonals.begin)};
  }

  // Whether the tile needs no mask.
  BACKREEL_HOST_DEVICE bool sees_all(Range query, Range key) const {
    return sees(query.begin, key.end - 1) && sees(query.end - 1, key.begin);
  }
};

// What gives a query's probabilities back: p = exp(scale * (score - max)) / sum, for unscaled scores. One
// logarithm of both would lose the sum beside a large max. A query that sees no key has both 0.
template <class W>
struct alignas(2 * sizeof(W)) SoftmaxStatistics {
  W max, sum;
};

// No size is 0.
struct AttentionParams {
  DType dtype;
  Heads q, k, v, out;  // `out` is dense.
  void* statistics;    // SoftmaxStatistics of the wide type, [batch, heads, queries]. Null if not wanted.
  int64_t batch, queries, keys, heads, groups, width, value_width;
  double scale;  // Positive, and a normal number of the wide type even when multiplied by 2.
  bool causal;
  int64_t window;       // At most `keys`, or 0 for all.
  Sequences sequences;  // Of the queries.
  IndexView kv_lengths;
  FaultSink bad_length;

  BACKREEL_HOST_DEVICE int64_t heads_per_group() const { return heads / groups; }
  BACKREEL_HOST_DEVICE int64_t rows() const { return batch * heads * queries; }
  BACKREEL_HOST_DEVICE bool is_packed() const { return sequences.boundaries.data != nullptr; }

  // Volatile, so that a kernel can guess at it before its PDL wait, and read it again after.
  BACKREEL_HOST_DEVICE int64_t length_of(int64_t sequence) const {
    if (kv_lengths.data == nullptr) return keys;
    return kv_lengths.is_64_bit ? static_cast<const volatile int64_t*>(kv_lengths.data)[sequence]
                                : static_cast<const volatile int32_t*>(kv_lengths.data)[sequence];
  }

  // It stays in bounds even if the index arguments are bad.
  BACKREEL_HOST_DEVICE AttentionProblem problem(int64_t sequence) const {
    AttentionProblem p{sequence, 0, queries, Range{0, keys}.clamp(length_of(sequence)), {}};
    if (is_packed()) {
      const Range tokens = sequences.range(sequence);
      const int64_t length = tokens.begin < tokens.end ? tokens.size() : 0;
      p = {0, length > 0 ? tokens.begin : 0, length, length, {}};
    }
    const int64_t end = causal ? p.keys - p.queries + 1 : p.keys;
    p.diagonals = {window > 0 ? end - window : -p.queries, end};
    return p;
  }

  // With those past kv_lengths.
  BACKREEL_HOST_DEVICE int64_t stored_keys(const AttentionProblem& p) const {
    return is_packed() ? p.keys : keys;
  }

  // For 0 to `sequences.count`.
  BACKREEL_HOST_DEVICE void check(int64_t i) const {
    if (is_packed()) return static_cast<void>(sequences.check(i));
    const int64_t length = i < batch ? kv_lengths.at_or(i, keys) : 0;
    if (length < 0 || length > keys) bad_length.raise(keys, i, length);
  }

  // Where a query's statistics are.
  BACKREEL_HOST_DEVICE int64_t row_of(const AttentionProblem& p, int64_t query, int64_t head) const {
    return (((p.batch * heads) + head) * queries) + p.start + query;
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

// Writes every element of the three gradients, whose rows are aligned as the inputs' are.
struct AttentionBackwardParams {
  AttentionParams forward;
  Heads dy, dq, dk, dv;

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
