#pragma once

#include "core/tensor/checks.h"

// What the indexing ops, max and topk share.
namespace backreel::detail {

enum class Indices {
  per_slice,             // One for each position of the gathered axis, of any shape.
  per_element,           // Shaped like the result.
  distinct_per_element,  // The same, and no two along the axis are equal.
};

// Gathers along an axis of the table, and gives the result the shape `out_shape`. Not recorded.
Tensor gather_along(const Checks& check, const Tensor& table, int axis, const Tensor& index, Indices kind,
                    const Shape& out_shape);

// Its transpose adds to a table of the same dtype, or of the widened one. Not recorded.
Tensor scatter_add(const Checks& check, Tensor table, const Tensor& gathered, int axis, const Tensor& index,
                   Indices kind);

// `gather_along`, recorded under the op's name.
Tensor tracked_gather(const Checks& check, const Tensor& table, int axis, const Tensor& index, Indices kind,
                      const Shape& out_shape);

}  // namespace backreel::detail
