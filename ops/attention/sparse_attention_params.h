#pragma once

#include <type_traits>

#include "ops/attention/attention_params.h"

namespace backreel::detail {

// Each query has a list of `count` keys for each group, which that group's heads attend to. Lists are
// numbered [batch, queries, groups]. Only `keys` and `count` may be 0.
struct SparseAttentionParams {
  static constexpr int64_t kPadding = -1;

  DType dtype;
  Heads q, k, v, out;  // With aligned rows. `out` is dense.
  void* statistics;    // SoftmaxStatistics of the wide type, [batch, queries, heads]. Null if not wanted.
  int64_t batch, queries, keys, heads, groups, width, value_width;
  double scale;  // As AttentionParams'.
  int64_t count;
  IndexView indices;
  bool groups_share_lists;  // Whether `indices` has 1 for G.
  FaultSink bad_index;

  struct List {
    int64_t batch, query, group;
    int64_t first_head;
    int64_t first_index;  // In `indices`.
  };

  BACKREEL_HOST_DEVICE int64_t heads_per_group() const { return heads / groups; }
  BACKREEL_HOST_DEVICE int64_t lists() const { return batch * queries * groups; }

  // The statistics of its heads start at number * heads_per_group().
  BACKREEL_HOST_DEVICE List list(int64_t number) const {
    const int64_t token = number / groups;
    const int64_t group = number % groups;
    return {token / queries, token % queries, group, group * heads_per_group(),
            (groups_share_lists ? token : number) * count};
  }

  // A list's row of q, out or their gradients, for a head of its group.
  template <class T>
  static BACKREEL_HOST_DEVICE T* head_of(const Heads& x, const List& list, int64_t head) {
    return x.at<T>(list.batch, list.query, list.first_head + head);
  }

  // The key at a position of `indices`. A bad one is read as padding, which keeps a kernel in bounds.
  BACKREEL_HOST_DEVICE int64_t key_at(int64_t position) const {
    const int64_t key = indices[position];
    return key >= 0 && key < keys ? key : kPadding;
  }

  // In a dense k.
  BACKREEL_HOST_DEVICE int64_t row_of_key(const List& list, int64_t key) const {
    return (((list.batch * keys) + key) * groups) + list.group;
  }

  BACKREEL_HOST_DEVICE void check(int64_t position) const {
    const int64_t key = indices[position];
    if (key < kPadding || key >= keys) bad_index.raise(keys - 1, position, key);
  }

  void run(Cpu) const;  // The op has checked the indices.
  void run(Gpu) const;
};

// Backward's terms are most of a GPU's traffic, so they stay in bf16. They would underflow f16.
template <class T>
using GpuTerm = std::conditional_t<std::is_same_v<T, Half>, float, T>;

// For a chunk of lists it writes dq, and the terms of dk and dv: a row for each pair of a list and a slot in
// it, summed over the group's heads. The op then adds those up by key.
struct SparseAttentionBackwardParams {
  SparseAttentionParams forward;  // `keys` and `count` are above 0.
  Range lists;
  Heads dy, dq;
  // Dense [pairs, width] and [pairs, value_width], of the wide type, or on a GPU of GpuTerm. Either is null
  // if it is not wanted. The rows of padding need not be written.
  void* dk_terms;
  void* dv_terms;
  bool folds_dv;          // Adds dv's terms to the first columns of dk's, in place of `dv_terms`.
  int64_t* destinations;  // [pairs].

  BACKREEL_HOST_DEVICE int64_t pairs() const { return lists.size() * forward.count; }

  // The row of a dense k that a slot names, or kPadding.
  BACKREEL_HOST_DEVICE int64_t destination(const SparseAttentionParams::List& list, int64_t slot) const {
    const int64_t key = forward.key_at(list.first_index + slot);
    return key < 0 ? key : forward.row_of_key(list, key);
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
