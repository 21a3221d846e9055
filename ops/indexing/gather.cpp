#include "ops/indexing/gather.h"

#include <backreel/autograd.h>

#include "autograd/accumulated_grad.h"
#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/index_argument.h"
#include "ops/indexing/gather_params.h"

namespace backreel::detail {
namespace {

GatherMap gather_map(const Shape& table_shape, int axis, const Tensor& index, const IndexArgument& argument,
                     Indices kind) {
  const auto [outer, limit, inner] = split_at(table_shape, axis);
  const bool per_element = kind != Indices::per_slice;
  return {
      .outer = outer,
      .length = per_element ? index.size(axis) : index.numel(),
      .inner = inner,
      .indices = argument.bounded(limit, "indices must be from 0 to {}, but the one at position {} is {}"),
      .per_element = per_element};
}

}  // namespace

Tensor gather_along(const Checks& check, const Tensor& table, int axis, const Tensor& index, Indices kind,
                    const Shape& out_shape) {
  const IndexArgument argument(check, "the index", index, table.device());
  const GatherMap map = gather_map(table.shape(), axis, index, argument, kind);
  check.size(out_shape);
  Tensor gathered = allocate_like(table, out_shape);
  if (gathered.numel() == 0) return gathered;
  const Tensor source = dense(table);
  touches_only(source, gathered.numel());
  launch(table.device(), GatherParams{table.dtype(), map, source.raw_data(), gathered.raw_data()});
  return gathered;
}

Tensor scatter_add(const Checks& check, Tensor table, const Tensor& gathered, int axis, const Tensor& index,
                   Indices kind) {
  const IndexArgument argument(check, "the index", index, gathered.device());
  const GatherMap map = gather_map(table.shape(), axis, index, argument, kind);
  if (gathered.numel() == 0) return table;
  const Tensor source = dense(gathered);
  touches_only(table, gathered.numel());
  launch(gathered.device(), ScatterAddParams{.dtype = gathered.dtype(),
                                             .map = map,
                                             .gathered = source.raw_data(),
                                             .table_dtype = table.dtype(),
                                             .table = table.raw_data(),
                                             .distinct = kind == Indices::distinct_per_element});
  return table;
}

Tensor tracked_gather(const Checks& check, const Tensor& table, int axis, const Tensor& index, Indices kind,
                      const Shape& out_shape) {
  const Tensor gathered = gather_along(check, table, axis, index, kind, out_shape);
  const auto backward = [check, axis, kind](const BackwardContext& context) -> Tensors {
    // Adding in place spares each of many lookups a pass over the whole table.
    Tensor sum = take_reusable_accumulated_grad(context, 0);
    if (!sum.defined()) {
      sum = filled(context.shape(0), accumulation_dtype(context, 0), context.grad().device(), 0);
    }
    return {scatter_add(check, std::move(sum), context.grad(), axis, context.saved(0), kind)};
  };
  return record(check.op(),
                {.inputs = {table}, .outputs = {gathered}, .saved = {index}, .backward = backward})[0];
}

}  // namespace backreel::detail
