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

Picking picking_of(const Shape& table_shape, int axis, const Tensor& index, const IndexArgument& argument,
                   Indices kind) {
  const auto [outer, length, inner] = split_at(table_shape, axis);
  const bool per_element = kind != Indices::per_slice;
  return {
      .outer = outer,
      .picks = per_element ? index.size(axis) : index.numel(),
      .inner = inner,
      .indices = argument.bounded(length, "indices must be from 0 to {}, but the one at position {} is {}"),
      .per_element = per_element};
}

// Adds to a table of the widened dtype, or fills one of 16 bits that holds zeros.
Tensor scatter_into(Tensor table, const Checks& check, const Tensor& picked, int axis, const Tensor& index,
                    Indices kind) {
  const IndexArgument argument(check, "the index", index, picked.device());
  const Picking picking = picking_of(table.shape(), axis, index, argument, kind);
  if (picked.numel() == 0) return table;
  const Tensor source = dense(picked);
  touches_only(table, picked.numel());
  launch(picked.device(), ScatterAddParams{.dtype = picked.dtype(),
                                           .picking = picking,
                                           .picked = source.raw_data(),
                                           .table_dtype = table.dtype(),
                                           .table = table.raw_data(),
                                           .distinct = kind == Indices::distinct_per_element});
  return table;
}

}  // namespace

Tensor pick(const Checks& check, const Tensor& table, int axis, const Tensor& index, Indices kind,
            const Shape& out_shape) {
  const IndexArgument argument(check, "the index", index, table.device());
  const Picking picking = picking_of(table.shape(), axis, index, argument, kind);
  check.size(out_shape);
  Tensor picked = allocate_like(table, out_shape);
  if (picked.numel() == 0) return picked;
  const Tensor source = dense(table);
  touches_only(source, picked.numel());
  launch(table.device(), GatherParams{table.dtype(), picking, source.raw_data(), picked.raw_data()});
  return picked;
}

Tensor scatter_add(const Checks& check, const Tensor& picked, int axis, const Tensor& index, Indices kind,
                   const Shape& table_shape, DType table_dtype) {
  return scatter_into(filled(table_shape, table_dtype, picked.device(), 0), check, picked, axis, index, kind);
}

Tensor tracked_pick(const Checks& check, const Tensor& table, int axis, const Tensor& index, Indices kind,
                    const Shape& out_shape) {
  const Tensor picked = pick(check, table, axis, index, kind, out_shape);
  const auto backward = [check, axis, kind](const BackwardContext& context) -> Tensors {
    // Adding in place keeps many lookups in one table from costing its size each. A sum in 16 bits has only
    // two.
    const DType dtype = accumulation_dtype(context, 0);
    Tensor sum = is_16_bit_float(dtype) ? Tensor{} : take_spare_accumulated_grad(context, 0);
    if (!sum.defined()) sum = filled(context.shape(0), dtype, context.grad().device(), 0);
    return {scatter_into(std::move(sum), check, context.grad(), axis, context.saved(0), kind)};
  };
  return record(check.op(),
                {.inputs = {table}, .outputs = {picked}, .saved = {index}, .backward = backward})[0];
}

}  // namespace backreel::detail
