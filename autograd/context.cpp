#include <backreel/autograd.h>

#include <utility>

#include "autograd/accumulated_grad.h"
#include "autograd/pass.h"
#include "core/runtime/capture.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("backward");

void check_index(const BackwardFrame& frame, std::string_view what, size_t index, size_t count) {
  check.that(index < count, frame.record.name, " asked for ", what, ' ', index, ", but recorded ", count);
}

const Edge& edge_of(const BackwardFrame& frame, size_t input) {
  check_index(frame, "input", input, frame.record.inputs.size());
  return frame.record.inputs[input];
}

const Edge& needed_edge(const BackwardFrame& frame, std::string_view what, size_t input) {
  const Edge& edge = edge_of(frame, input);
  check.that(edge.record != nullptr, frame.record.name, " asked for the ", what, " of input ", input,
             ", which needs no gradient");
  return edge;
}

}  // namespace

const Tensor& BackwardContext::grad(size_t output) const {
  check_index(frame_, "the gradient of output", output, frame_.grads.size());
  return frame_.grads[output];
}

const Tensor& BackwardContext::saved(size_t index) const {
  check_index(frame_, "saved tensor", index, frame_.rule.saved.size());
  return frame_.rule.saved[index].tensor;
}

bool BackwardContext::needs(size_t input) const { return edge_of(frame_, input).record != nullptr; }

const Shape& BackwardContext::shape(size_t input) const {
  return signature_at(needed_edge(frame_, "shape", input)).shape;
}

DType BackwardContext::grad_dtype(size_t input) const {
  return grad_dtype_at(needed_edge(frame_, "gradient dtype", input));
}

DType detail::accumulation_dtype(const BackwardContext& context, size_t input) {
  const BackwardFrame& frame = BackwardFrame::of(context);
  return frame.pending.accumulation_dtype(needed_edge(frame, "gradient dtype", input));
}

Tensor detail::take_accumulated_grad(const BackwardContext& context, size_t input) {
  const Edge& edge = edge_of(BackwardFrame::of(context), input);
  return edge.record ? take_accumulated_grad(context, input, signature_at(edge).dtype) : Tensor{};
}

Tensor detail::take_accumulated_grad(const BackwardContext& context, size_t input, DType dtype) {
  const BackwardFrame& frame = BackwardFrame::of(context);
  const Edge& edge = needed_edge(frame, "sum", input);
  Tensor& sum = frame.pending.at(edge);
  const bool is_plain = sum.defined() && sum.is_contiguous() && sum.dtype() == dtype &&
                        frame.pending.accumulation_dtype(edge) == dtype;
  return is_plain ? std::exchange(sum, {}) : Tensor{};
}

Tensor detail::take_reusable_accumulated_grad(const BackwardContext& context, size_t input) {
  const BackwardFrame& frame = BackwardFrame::of(context);
  const Edge& edge = needed_edge(frame, "sum", input);
  const DType dtype = frame.pending.accumulation_dtype(edge);
  Tensor sum = std::exchange(frame.pending.at(edge), {});
  if (sum.defined() && (sum.dtype() != dtype || !is_reusable(sum))) return copy_of(sum, dtype, sum.device());
  return sum;
}

Tensor detail::allocate_grad(const BackwardContext& context, size_t input, const Tensor& like) {
  const BackwardFrame& frame = BackwardFrame::of(context);
  const Edge& edge = edge_of(frame, input);
  const Tensor place = edge.record ? frame.pending.partitions().lend(*edge.record) : Tensor{};
  return place.defined() ? place : allocate_like(like, like.shape());
}

Tensor detail::reuse_saved_or_allocate(const BackwardContext& context, size_t index) {
  const Tensor& saved = context.saved(index);
  const Capture* const capture = Capture::in_progress();
  const bool is_read_again = BackwardFrame::of(context).record.retaining_passes > 0 ||
                             (capture != nullptr && !capture->footprint().has_made(saved));
  if (is_read_again || !is_reusable(saved)) return allocate_like(saved, saved.shape());
  mark_written(saved);  // So that a pass which fails from here on cannot be run again.
  return saved;
}

}  // namespace backreel
