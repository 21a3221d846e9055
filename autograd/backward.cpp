#include <backreel/autograd.h>
#include <backreel/creation.h>

#include <algorithm>
#include <span>
#include <utility>

#include "autograd/accumulated_grad.h"
#include "autograd/graph/captured_grads.h"
#include "autograd/pass.h"
#include "autograd/recompute/segment.h"
#include "autograd/tape_reservation.h"
#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("backward");

void accumulate_into_leaf(const std::shared_ptr<Record>& record, Tensor grad) {
  note_grad_use(record, GradUse::add);
  Leaf& leaf = *record->leaf;
  const std::scoped_lock lock(leaf.mutex);
  leaf.grad.add(std::move(grad), leaf.grad_dtype);
}

void send(PendingGrads& pending, const Edge& edge, Tensor grad, DType accumulation_dtype) {
  if (grad.requires_grad()) grad = grad.detach();
  accumulate(pending.at(edge), std::move(grad), accumulation_dtype);
}

void check_gradient(const Record& record, size_t input, const Tensor& grad, DType accumulation_dtype) {
  const Edge& edge = record.inputs[input];
  const Signature& wanted = signature_at(edge);
  const TensorImpl& got = TensorImpl::of(grad);
  if (got.shape == wanted.shape && got.storage->device == wanted.device &&
      (got.dtype == wanted.dtype || got.dtype == accumulation_dtype)) {
    return;
  }
  const DType collected = grad_dtype_at(edge);
  check.fail(record.name, " must return a gradient like its input ", input, ", which is ", wanted,
             collected == wanted.dtype ? "" : message(" and collects ", collected), ", but returned ",
             about(grad));
}

// Turns the gradients of a record's outputs into those of its inputs.
void run_rule(const Record& record, const Rule& rule, std::span<Tensor> grads, PendingGrads& pending) {
  const Span span(record.name, Span::Kind::backward);
  for (size_t i = 0; record.has_16_bit_output && i < grads.size(); ++i) {
    const DType dtype = record.outputs[i].dtype;
    if (grads[i].defined() && grads[i].dtype() != dtype) grads[i] = dense(grads[i], dtype);
  }
  Tensors results = BackwardFrame{record, rule, grads, pending}.call_rule();
  check.that(results.size() == record.inputs.size(), record.name,
             " must return one gradient for each of its ", record.inputs.size(), " inputs, but returned ",
             results.size());

  // This leaves a gradient that was passed straight through with one owner.
  for (Tensor& grad : grads) grad = {};
  for (size_t input = 0; input < results.size(); ++input) {
    Tensor grad = std::move(results[input]);
    const Edge& edge = record.inputs[input];
    if (!edge.record || !grad.defined()) continue;
    const DType accumulation_dtype = pending.accumulation_dtype(edge);
    check_gradient(record, input, grad, accumulation_dtype);
    send(pending, edge, std::move(grad), accumulation_dtype);
  }
}

// The recomputed rules of the current segment. The pass owns them, so that a retained tape stays small.
class RecomputedRules {
 public:
  // Drops the rules when the pass leaves their segment.
  void move_to(const SegmentRef& segment_ref) {
    if (segment_ref.segment == segment_) return;
    rules_.clear();
    segment_ = segment_ref.segment;
  }

  // A pass runs a segment's records from last to first, so the later rules are dropped too.
  Rule take(size_t index) {
    if (rules_.empty()) rules_ = recompute(*segment_);
    Rule rule = std::move(rules_[index]);
    rules_.resize(index);
    return rule;
  }

 private:
  std::shared_ptr<const RecomputeSegment> segment_;
  std::vector<Rule> rules_;
};

void run(const std::shared_ptr<Record>& record, std::span<Tensor> grads, PendingGrads& pending,
         RecomputedRules& recomputed) {
  recomputed.move_to(record->segment_ref);
  if (pending.partitions().has(*record)) {
    const Span span(record->name, Span::Kind::backward);
    pending.at(record->inputs[0]) = pending.partitions().add(*record, std::exchange(grads[0], {}));
    return;
  }
  if (std::ranges::none_of(grads, &Tensor::defined)) return;
  if (record->leaf) return accumulate_into_leaf(record, std::move(grads[0]));
  record->rule.check_unchanged(record->name);  // An earlier backward function may have written to something.
  if (!record->segment_ref.segment) return run_rule(*record, record->rule, grads, pending);
  const Rule rule = recomputed.take(record->segment_ref.index);
  rule.check_unchanged(record->name);
  run_rule(*record, rule, grads, pending);
}

void check_tracked(const Tensor& result) {
  check.defined("the result", result);
  check.that(result.requires_grad(), about(result),
             " is not tracked: no input requires grad, it was made under NoGrad, or it comes from a gradient "
             "(higher-order gradients are not supported)");
}

}  // namespace

void detail::run_backward(const Tensor& result, const Tensor& grad_output, const BackwardOptions& options,
                          BackwardHook* hook) {
  check.that(!is_inside_segment(),
             "a checkpointed function runs twice, so it must not call backward. Return the result from it, "
             "and call backward outside");
  const Span span("backward", Span::Kind::region);
  const Edge& root = TensorImpl::of(result).source;
  TapeReservation reservation(root.record, options.retain_tape);
  const Records& records = reservation.records();

  const NoGrad no_grad;
  PendingGrads pending(records);
  RecomputedRules recomputed;
  send(pending, root, grad_output, grad_output.dtype());
  if (hook != nullptr) hook->begin(records);
  for (size_t position = 0; position < records.size(); ++position) {
    if (hook != nullptr) hook->before_record(position, pending);
    run(records[position], pending.start_record(position), pending, recomputed);
    reservation.end_record(position);
  }
}

void Tensor::backward() const { backward(BackwardOptions{}); }

void Tensor::backward(const BackwardOptions& options) const {
  check_tracked(*this);
  check.that(numel() == 1, "without grad_output the result must have one element, but is ", about(*this));
  backward(ones_like(*this), options);
}

void Tensor::backward(const Tensor& grad_output, const BackwardOptions& options) const {
  check_tracked(*this);
  if (are_mixed_scalars(grad_output, *this)) return backward(dense(grad_output, dtype()), options);
  check.alike("grad_output", grad_output, "the result", *this);
  check.that(grad_output.shape() == shape(), "grad_output must have the shape of the result, but they are ",
             about(grad_output), " and ", about(*this));
  run_backward(*this, grad_output, options);
}

}  // namespace backreel
