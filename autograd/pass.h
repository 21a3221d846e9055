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

  std::span<Tensor> of_record(size_t position) {
    return std::span(grads_).subspan(starts_[position], starts_[position + 1] - starts_[position]);
  }

  Tensor& at(const Edge& edge) {
    const auto found = std::ranges::lower_bound(sequences_, edge.record->sequence, std::greater{});
    return of_record(found - sequences_.begin())[edge.output];
  }

 private:
  std::vector<uint64_t> sequences_;
  std::vector<size_t> starts_;
  Tensors grads_;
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
