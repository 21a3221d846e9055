#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "autograd/partitions.h"
#include "autograd/tape.h"
#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/util/override.h"

namespace backreel::detail {

// The accumulated gradient of each record's outputs. The pass owns them, so that passes can share records.
class PendingGrads {
 public:
  // The records are in the order of `reachable_from`.
  explicit PendingGrads(const Records& records) : partitions_(records) {
    sequences_.reserve(records.size());
    starts_.reserve(records.size() + 1);
    starts_.push_back(0);
    bool has_16_bits = false;
    for (const auto& record : records) {
      sequences_.push_back(record->sequence);
      starts_.push_back(starts_.back() + record->outputs.size());
      has_16_bits |= record->has_16_bit_output;
    }
    grads_.resize(starts_.back());
    if (has_16_bits) count_terms(records);
  }

  // Moves on to this record, and returns the gradients of its outputs.
  std::span<Tensor> start_record(size_t position) {
    next_ = std::min(position + 1, sequences_.size() - 1);
    return std::span(grads_).subspan(starts_[position], starts_[position + 1] - starts_[position]);
  }

  Tensor& at(const Edge& edge) { return grads_[slot_of(edge)]; }
  Partitions& partitions() { return partitions_; }

  // A sum of two terms is rounded only once anyway, so 16-bit gradients accumulate in f32 only from three.
  DType accumulation_dtype(const Edge& edge) {
    const DType dtype = grad_dtype_at(edge);
    return is_16_bit_float(dtype) && terms_[slot_of(edge)] > 2 ? f32 : dtype;
  }

 private:
  void count_terms(const Records& records) {
    terms_.resize(grads_.size());
    for (const auto& record : records) {
      for (const Edge& edge : record->inputs) {
        if (edge.record && is_16_bit_float(signature_at(edge).dtype)) ++terms_[slot_of(edge)];
      }
    }
  }

  size_t slot_of(const Edge& edge) { return starts_[position_of(edge.record->sequence)] + edge.output; }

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
  std::vector<size_t> terms_;  // How many edges lead to each 16-bit output.
  size_t next_ = 0, found_ = 0;
  Partitions partitions_;
};

// The state behind a BackwardContext, for one call of a rule.
struct BackwardFrame {
  const Record& record;
  const Rule& rule;
  std::span<const Tensor> grads;
  PendingGrads& pending;

  static const BackwardFrame& of(const BackwardContext& context) { return context.frame_; }
  Tensors call_rule() const {
    if (!rule.is_user_defined) return rule.backward(BackwardContext(*this));
    const Override users_code(open_spans, 0);
    return rule.backward(BackwardContext(*this));
  }
};

// Callbacks from a backward pass. If a hook takes a leaf's gradient out of the pass, that leaf is skipped.
class BackwardHook {
 public:
  virtual ~BackwardHook() = default;

  // The pass has been checked, and will run these records in this order.
  virtual void begin(const Records& records) = 0;
  virtual void before_record(size_t position, PendingGrads& pending) = 0;
};

// The result must be tracked, and `grad_output` must have its shape, dtype and device.
void run_backward(const Tensor& result, const Tensor& grad_output, const BackwardOptions& options,
                  BackwardHook* hook = nullptr);

}  // namespace backreel::detail
