#pragma once

#include "core/tensor/checks.h"

// What the indexing ops, max and topk share.
namespace backreel::detail {

enum class Indices {
  // One for each position of the picked axis, of any shape.
  per_slice,
  // Shaped like the result.
  per_element,
  // The same, and no two along the axis are equal.
  distinct_per_element,
};

// Picks along an axis of the table, and gives the result the shape `out_shape`. Not recorded.
Tensor pick(const Checks& check, const Tensor& table, int axis, const Tensor& index, Indices kind,
            const Shape& out_shape);

// The transpose of `pick`, as a tensor of the table's shape, in picked's dtype or the widened one. Not
// recorded.
Tensor scatter_add(const Checks& check, const Tensor& picked, int axis, const Tensor& index, Indices kind,
                   const Shape& table_shape, DType table_dtype);

// `pick`, recorded under the op's name.
Tensor tracked_pick(const Checks& check, const Tensor& table, int axis, const Tensor& index, Indices kind,
                    const Shape& out_shape);

}  // namespace backreel::detail
