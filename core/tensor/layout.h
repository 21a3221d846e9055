#pragma once

#include <backreel/shape.h>

#include <optional>
#include <span>
#include <string>

// Arithmetic on shapes and strides.
namespace backreel::detail {

// As in "[2,3]".
std::string format_shape(std::span<const int64_t> sizes);

int64_t element_count(const Shape& shape);
Shape dense_strides(const Shape& shape);
bool is_dense(const Shape& shape, const Shape& strides);

// From the first element to the last, gaps included. No stride is negative.
int64_t elements_spanned(const Shape& shape, const Shape& strides);
// Whether each axis steps over all that those of smaller stride span, so that no two positions alias.
bool has_nested_axes(const Shape& shape, const Shape& strides);

Shape reversed(const Shape& shape);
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
