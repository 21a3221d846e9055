#pragma once

#include <backreel/shape.h>

#include <optional>

// Arithmetic on shapes and strides.
namespace backreel::detail {

int64_t element_count(const Shape& shape);
Shape dense_strides(const Shape& shape);
bool is_dense(const Shape& shape, const Shape& strides);

Shape with_size(Shape shape, int axis, int64_t size);
Shape with_axis(const Shape& shape, int axis, int64_t size);
Shape without_axis(const Shape& shape, int axis);

// A shape seen as [outer, length, inner] around one axis.
struct AxisSplit {
  int64_t outer, length, inner;
};
AxisSplit split_at(const Shape& shape, int axis);

// The strides that show the same elements in the same order under `target`, if any do.
std::optional<Shape> reshaped_strides(const Shape& shape, const Shape& strides, const Shape& target);

// The strides that repeat the elements over `target`, if the shape broadcasts to it.
std::optional<Shape> broadcast_strides(const Shape& shape, const Shape& strides, const Shape& target);

}  // namespace backreel::detail
