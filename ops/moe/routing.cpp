#include <backreel/autograd.h>
#include <backreel/routing.h>

#include "autograd/accumulated_grad.h"
#include "autograd/grad_mode.h"
#include "core/profiler/span.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/moe/permutation.h"

namespace backreel {
namespace {

using namespace detail;

Tensors dispatch_backward(const BackwardContext& context) {
  return {unpermute_tokens(context.saved(0), context.grad(), {}, take_accumulated_grad(context, 0))};
}

Tensors combine_backward(const BackwardContext& context) {
  const Tensor& dy = context.grad();
  const Tensor& row_of_slot = context.saved(0);
  const PermuteArguments args{
      .weights = context.saved(1),
      .rows = context.needs(0) ? allocate_like(dy, {row_of_slot.numel(), dy.size(1)}) : Tensor{},
      .expert_outputs = context.saved(2),
      .grad_weights =
          context.needs(1) ? allocate(row_of_slot.shape(), context.grad_dtype(1), dy.device()) : Tensor{}};
  if (context.needs(0) || context.needs(1)) permute_tokens(row_of_slot, dy, args);
  return {args.rows, args.grad_weights, dy};
}

void check_rows(const Checks& check, std::string_view role, const Tensor& matrix, int64_t rows,
                const Tensor& row_of_slot) {
  check.floating(role, matrix);
  check.that(matrix.dim() == 2 && matrix.size(0) == rows, role, " must be [", rows,
             ", width] for experts of shape ", row_of_slot.shape(), ", but is ", about(matrix));
  check.that(row_of_slot.device().is_cpu() || row_of_slot.device() == matrix.device(), role,
             " must be on the experts' device (", row_of_slot.device(), "), but is ", about(matrix));
}

}  // namespace

Routing::Routing(const Tensor& experts, int64_t expert_count) {
  constexpr Checks check("Routing");
  const Span span(check.op());
  check.rank("experts", experts, 2, "[tokens, choices]");
  check.that(expert_count > 0, "expert_count must be 1 or more, but is ", expert_count);
  const SortedSlots sorted = ExpertsArgument(check, experts, expert_count, experts.device())
                                 .sort({.last_group_takes_empty_slots = true});
  batch_sizes_ = sorted.batch_sizes;
  row_of_slot_ = sorted.row_of_slot;
}

Tensor Routing::dispatch(const Tensor& x) const {
  constexpr Checks check("dispatch");
  const Span span(check.op());
  check_rows(check, "x", x, row_of_slot_.size(0), row_of_slot_);
  const Shape shape{row_of_slot_.numel(), x.size(1)};
  check.size(shape);
  const Tensor row_of_slot = dense(row_of_slot_, i64, x.device());
  const Tensor rows = allocate_like(x, shape);
  permute_tokens(row_of_slot, x, {.rows = rows});
  return record(check.op(),
                {.inputs = {x}, .outputs = {rows}, .saved = {row_of_slot}, .backward = dispatch_backward})[0];
}

Tensor Routing::combine(const Tensor& y, const Tensor& weights, const Tensor& residual) const {
  constexpr Checks check("combine");
  const Span span(check.op());
  check_rows(check, "y", y, row_of_slot_.numel(), row_of_slot_);
  check.parameter("y", y, "weights", weights);
  check.that(weights.shape() == row_of_slot_.shape(), "weights must be ", row_of_slot_.shape(),
             " like the experts, but are ", about(weights));
  const Shape shape{row_of_slot_.size(0), y.size(1)};
  check.size(shape);
  if (residual.defined()) {
    check.alike("y", y, "the residual", residual);
    check.that(residual.shape() == shape, "the residual must be ", shape, ", but is ", about(residual));
  }
  const Tensor row_of_slot = dense(row_of_slot_, i64, y.device());
  return record(check.op(), {.inputs = {y, weights, residual},
                             .outputs = {unpermute_tokens(row_of_slot, y, weights, residual)},
                             .saved = {row_of_slot, keep_for(y, weights), keep_for(weights, y)},
                             .backward = combine_backward})[0];
}

}  // namespace backreel
