#pragma once

#include <cmath>
#include <limits>

#include "core/kernels/convert.h"
#include "ops/common/elementary.h"

// A `group` is the threads that share a token: one on the CPU, and a subwarp on the GPU. It calls `f` with
// each index below `count`, on one of its threads.
//   max(count, f) and sum(count, f)  reduce the values for every thread. `max` passes over NaN;
//   for_each(count, f)               only calls it;
//   store(row, count, f)             rounds the values into a row, before any later write of the group's;
//   cached<Slot>(choices, f)         is `f`, but keeps its values, in one of kRouterCacheSlots.
namespace backreel::detail {

constexpr int kRouterCacheSlots = 3;

template <class W>
constexpr W kMaskedLogit = -std::numeric_limits<W>::infinity();

// Gives a logit's score over the sum of the scores of a set of logits, which is 0 if they are all -inf.
template <class W>
struct Probability {
  bool is_sigmoid;
  W shift, sum;

  template <class Group, class Logit>
  static BACKREEL_HOST_DEVICE Probability among(const Group& group, int64_t count, const Logit& logit,
                                                bool is_sigmoid) {
    const W top = group.max(count, logit);
    Probability probability{is_sigmoid, top == kMaskedLogit<W> || (is_sigmoid && top > 0) ? 0 : top, 1};
    const W total = group.sum(count, [&](int64_t i) { return probability.term(logit(i)); });
    if (total != 0) probability.sum = total;
    return probability;
  }

  // The score times exp(-shift), so that the largest neither overflows nor underflows.
  BACKREEL_HOST_DEVICE W term(W logit) const {
    if (!is_sigmoid) return elementary::exp_of_nonpositive(logit - shift);
    return elementary::exp_of_nonpositive((logit > 0 ? 0 : logit) - shift) *
           elementary::logistic(std::abs(logit));
  }

  BACKREEL_HOST_DEVICE W operator()(W logit) const { return term(logit) / sum; }
};

// What forward and backward share. The matrices are dense, and aligned as for RowParams.
struct Router {
  DType dtype;
  const void* logits;  // [tokens, expert_count].
  int64_t tokens, expert_count, choices;
  bool is_sigmoid, normalize;
  double scale;
  int64_t* experts;  // [tokens, choices].

  // Whether a weight depends on the logits of experts that were not chosen.
  BACKREEL_HOST_DEVICE bool weighs_by_whole_row() const { return !is_sigmoid && !normalize; }

  // These two return a function of the index.
  template <class T>
  BACKREEL_HOST_DEVICE auto logit_by_expert(int64_t token) const {
    return
        [row = static_cast<const T*>(logits) + (token * expert_count)](int64_t e) { return widen(row[e]); };
  }
  template <class T>
  BACKREEL_HOST_DEVICE auto logit_by_choice(int64_t token) const {
    return [logit = logit_by_expert<T>(token), chosen = experts + (token * choices)](int64_t choice) {
      return logit(chosen[choice]);
    };
  }
};

// Writes the experts and their weights. On the CPU the experts are given instead, and no bias. There is at
// least one slot.
struct RouteParams : Router {
  const void* bias;  // May be null.
  DType bias_dtype;
  void* weights;  // Widened.

  // The softmax over all the experts, where the choice or the weights need it.
  template <class W, class Group, class Logit>
  BACKREEL_HOST_DEVICE Probability<W> softmax(const Group& group, int64_t count, const Logit& logit) const {
    if (is_sigmoid || (normalize && bias == nullptr)) return {};
    return Probability<W>::among(group, count, logit, false);
  }

  template <class W>
  BACKREEL_HOST_DEVICE W score(const Probability<W>& softmax, W logit) const {
    return is_sigmoid ? elementary::logistic(logit) : softmax(logit);
  }

  // Calls store(choice, weight) for each of the chosen logits.
  template <class W, class Group, class Logit, class Store>
  BACKREEL_HOST_DEVICE void weigh(const Group& group, int64_t count, const Logit& chosen,
                                  const Probability<W>& softmax, const Store& store) const {
    const auto normalized = normalize ? Probability<W>::among(group, count, chosen, is_sigmoid) : softmax;
    group.for_each(count, [&](int64_t i) {
      store(i, (normalize ? normalized(chosen(i)) : score(softmax, chosen(i))) * static_cast<W>(scale));
    });
  }

  // For a token whose experts are written.
  template <class T, class Group>
  BACKREEL_HOST_DEVICE void write_weights(const Group& group, int64_t token,
                                          const Probability<Wide<T>>& softmax) const {
    Wide<T>* out = static_cast<Wide<T>*>(weights) + (token * choices);
    weigh(group, choices, group.template cached<0>(choices, logit_by_choice<T>(token)), softmax,
          [out](int64_t choice, Wide<T> weight) { out[choice] = weight; });
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

// Writes the whole of the logits' gradient. There is at least one slot.
struct RouteGradientParams : Router {
  const void* grad_weights;  // Widened, with these strides.
  int64_t token_stride, choice_stride;
  void* grad_logits;

  template <class T, class Group>
  BACKREEL_HOST_DEVICE void on_token(const Group& group, int64_t token) const {
    using W = Wide<T>;
    const auto logit = logit_by_expert<T>(token);
    const auto chosen = group.template cached<0>(choices, logit_by_choice<T>(token));
    const auto grad = group.template cached<1>(choices, [&](int64_t choice) {
      return static_cast<const W*>(grad_weights)[(token * token_stride) + (choice * choice_stride)] *
             static_cast<W>(scale);
    });
    T* out = static_cast<T*>(grad_logits) + (token * expert_count);
    const auto write_chosen = [&](const auto& value) {
      group.for_each(choices, [&](int64_t j) { out[experts[(token * choices) + j]] = convert<T>(value(j)); });
    };
    if (!weighs_by_whole_row()) group.store(out, expert_count, [](int64_t /*expert*/) { return W{0}; });
    if (is_sigmoid && !normalize) {
      return write_chosen([&](int64_t j) { return grad(j) * elementary::logistic_slope(chosen(j)); });
    }

    // The gradient of a score's logarithm is p * (grad - dot). That would cancel for a p near 1, so such a
    // major p is kept apart from the sums of the minor ones.
    const auto p = normalize ? Probability<W>::among(group, choices, chosen, is_sigmoid)
                             : Probability<W>::among(group, expert_count, logit, false);
    const auto is_major = [](W probability) { return probability > W{0.75}; };
    const auto minor = [&](W probability) { return is_major(probability) ? 0 : probability; };
    const auto chosen_p = group.template cached<2>(choices, [&](int64_t j) { return p(chosen(j)); });
    const W minor_dot = group.sum(choices, [&](int64_t j) { return minor(chosen_p(j)) * grad(j); });
    const W dot = group.sum(choices, [&](int64_t j) { return chosen_p(j) * grad(j); });
    W minor_sum = group.sum(choices, [&](int64_t j) { return minor(chosen_p(j)); });
    if (!normalize) {
      // With a constant for is_sigmoid, these loops vectorise.
      const Probability<W> softmax{false, p.shift, p.sum};
      minor_sum = group.sum(expert_count, [&](int64_t e) { return minor(softmax(logit(e))); });
      group.store(out, expert_count, [&](int64_t e) { return -dot * softmax(logit(e)); });
    }
    write_chosen([&](int64_t j) {
      const W own = chosen_p(j);
      const W grad_log_score = own * (is_major(own) ? (grad(j) * minor_sum) - minor_dot : grad(j) - dot);
      return is_sigmoid ? grad_log_score * elementary::logistic(-chosen(j)) : grad_log_score;
    });
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
