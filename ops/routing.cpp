#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/reductions.h>
#include <backreel/routing.h>

#include "backends.h"
#include "index_argument.h"
#include "picking.h"
#include "routing_kernel.h"
#include "tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;

// The rows of `matrix` that the index names, laid out as [index..., width].
Tensor rows_of(const Checks& check, const Tensor& matrix, const Tensor& index) {
  Shape shape = index.shape();
  shape.push_back(matrix.size(1));
  return pick(check, matrix, 0, index, Indices::per_slice, shape);
}

void check_rows(const Checks& check, std::string_view role, const Tensor& matrix, int64_t rows,
                const Shape& choices) {
  check.floating(role, matrix);
  check.that(matrix.dim() == 2 && matrix.size(0) == rows, role, " must be [", rows,
             ", width] for experts of shape ", choices, ", but is ", about(matrix));
}

}  // namespace

Routing::Routing(const Tensor& experts, int64_t expert_count) {
  constexpr Checks check("Routing");
  check.rank("experts", experts, 2, "[tokens, choices]");
  check.that(expert_count > 0, "expert_count must be 1 or more, but is ", expert_count);
  const Device device = experts.device();
  const IndexArgument argument(check, "experts", experts, device);
  const BoundedIndices ids =
      argument.bounded(expert_count, "experts must be from 0 to {}, but number {} is {}");

  choices_ = experts.shape();
  check.size({expert_count});
  batch_sizes_ = allocate({expert_count}, i64, device);
  row_of_slot_ = allocate(choices_, i64, device);
  slot_of_row_ = allocate({experts.numel()}, i64, device);
  token_of_row_ = allocate({experts.numel()}, i64, device);
  launch(device, RoutingKernel{.experts = ids,
                               .slots = experts.numel(),
                               .choices = experts.size(1),
                               .batch_sizes = batch_sizes_.data<int64_t>(),
                               .row_of_slot = row_of_slot_.data<int64_t>(),
                               .slot_of_row = slot_of_row_.data<int64_t>(),
                               .token_of_row = token_of_row_.data<int64_t>()});
}

// Each direction's gradient is the other direction's gather, so neither needs a scatter.

Tensor Routing::dispatch(const Tensor& x) const {
  static constexpr Checks check("dispatch");
  check_rows(check, "x", x, choices_[0], choices_);
  const auto backward = [](const BackwardContext& context) -> Tensors {
    return {sum(rows_of(check, context.grad(), context.saved(0)), 1)};
  };
  return record(check.op(), {.inputs = {x},
                             .outputs = {rows_of(check, x, token_of_row_)},
                             .saved = {row_of_slot_},
                             .backward = backward})[0];
}

Tensor Routing::combine(const Tensor& y, const Tensor& weights) const {
  static constexpr Checks check("combine");
  check_rows(check, "y", y, slot_of_row_.numel(), choices_);
  check.alike("y", y, "weights", weights);
  check.that(weights.shape() == choices_, "weights must be ", choices_, " like the experts, but are ",
             about(weights));
  const auto backward = [rows = y.shape()](const BackwardContext& context) -> Tensors {
    return {rows_of(check, context.grad().reshape(rows), context.saved(0))};
  };
  const Tensor by_token = record(check.op(), {.inputs = {y},
                                              .outputs = {rows_of(check, y, row_of_slot_)},
                                              .saved = {slot_of_row_},
                                              .backward = backward})[0];
  return sum(by_token * weights.unsqueeze(-1), 1);
}

}  // namespace backreel
