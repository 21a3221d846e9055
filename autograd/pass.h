#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "tape.h"

namespace backreel::detail {

// The gradients that wait for their records, one for each output. They live here, not in the records, so
// that passes can share records.
class PendingGrads {
 public:
  // The records are in the order of `reachable_from`.
  explicit PendingGrads(const Records& records) {
    sequences_.reserve(records.size());
    starts_.reserve(records.size() + 1);
    starts_.push_back(0);
    for (const auto& record : records) {
      sequences_.push_back(record->sequence);
      starts_.push_back(starts_.back() + record->outputs.size());
    }
    grads_.resize(starts_.back());
  }

  // The gradients of the record whose turn it is now.
  std::span<Tensor> start_turn(size_t position) {
    next_ = std::min(position + 1, sequences_.size() - 1);
    return std::span(grads_).subspan(starts_[position], starts_[position + 1] - starts_[position]);
  }

  Tensor& at(const Edge& edge) { return grads_[starts_[position_of(edge.record->sequence)] + edge.output]; }

 private:
  // Most edges lead to the next record, or to one that was just looked for.
  size_t position_of(uint64_t sequence) {
    if (sequences_[next_] == sequence) return next_;
    if (sequences_[found_] != sequence) {
      found_ = std::ranges::lower_bound(sequences_, sequence, std::greater{}) - sequences_.begin();
    }
    return found_;
  }

  std::vector<uint64_t> sequences_;
  std::vector<size_t> starts_;
  Tensors grads_;
  size_t next_ = 0, found_ = 0;
};

// What a BackwardContext shows: one record's turn in a pass.
struct Turn {
  const Record& record;
  const Rule& rule;
  std::span<const Tensor> grads;
  PendingGrads& pending;

  static const Turn& of(const BackwardContext& context) { return context.turn_; }
  Tensors call_rule() const { return rule.backward(BackwardContext(*this)); }
};

}  // namespace backreel::detail
