#include <backreel/autograd.h>
#include <backreel/routing.h>

#include "autograd/accumulated_grad.h"
#include "autograd/grad_mode.h"
#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/index_argument.h"
#include "ops/common/rows.h"
#include "ops/moe/routing_params.h"

namespace backreel {
namespace {

using namespace detail;

// Permute and unpermute are each other's gradient, so neither needs a scatter-add. Undefined means absent.
struct PermuteArguments {
  Tensor weights = {}, rows = {}, expert_outputs = {}, grad_weights = {};
};

Slots slots_of(const Tensor& row_of_slot, const Tensor& dense_weights) {
  return {row_of_slot.data<int64_t>(), row_of_slot.size(1), data_or_null(dense_weights),
          dense_weights.defined() && dense_weights.dtype() == f32};
}

void permute_tokens(const Tensor& row_of_slot, const Tensor& tokens, const PermuteArguments& args) {
  const Tensor source = aligned(tokens);
  const Tensor weights = dense(args.weights);
  const Tensor expert_outputs = aligned(args.expert_outputs);
  if (source.numel() == 0 && args.grad_weights.defined()) fill(args.grad_weights, 0);
  for_each_row(
      source.device(), row_of_slot.numel(), source.size(1),
      PermuteTokens{.dtype = source.dtype(),
                    .slots = slots_of(row_of_slot, weights),
                    .tokens = source.raw_data(),
                    .rows = data_or_null(args.rows),
                    .expert_outputs = data_or_null(expert_outputs),
                    .grad_weights = data_or_null(args.grad_weights),
                    .grad_weights_dtype = args.grad_weights.defined() ? args.grad_weights.dtype() : f32});
}

Tensor unpermute_tokens(const Tensor& row_of_slot, const Tensor& rows, const Tensor& weights,
                        const Tensor& addend) {
  const Tensor source = aligned(rows);
  const Tensor dense_weights = dense(weights);
  const Tensor dense_addend = aligned(addend);
  Tensor out = allocate_like(rows, {row_of_slot.size(0), rows.size(1)});
  if (out.numel() == 0) return out;
  launch(out.device(), UnpermuteTokensParams{.dtype = out.dtype(),
                                             .slots = slots_of(row_of_slot, dense_weights),
                                             .tokens = out.size(0),
                                             .width = out.size(1),
                                             .rows = source.raw_data(),
                                             .addend = data_or_null(dense_addend),
                                             .out = out.raw_data()});
  return out;
}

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
  const Device device = experts.device();
  const IndexArgument argument(check, "experts", experts, device);
  const BoundedIndices ids =
      argument.bounded(expert_count, "experts must be from 0 to {}, but the one at position {} is {}");

  check.size({expert_count});
  batch_sizes_ = allocate({expert_count}, i64, device);
  row_of_slot_ = allocate(experts.shape(), i64, device);
  launch(device, RoutingParams{.experts = ids,
                               .slots = experts.numel(),
                               .batch_sizes = batch_sizes_.data<int64_t>(),
                               .row_of_slot = row_of_slot_.data<int64_t>()});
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
