#include "core/tensor/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace backreel::detail {
namespace {

int64_t product(const int64_t* first, const int64_t* last) {
  return std::accumulate(first, last, int64_t{1}, std::multiplies{});
}

}  // namespace

std::string format_shape(std::span<const int64_t> sizes) {
  std::string list;
  for (const int64_t size : sizes) list += (list.empty() ? "" : ",") + std::to_string(size);
  return '[' + list + ']';
}

int64_t element_count(const Shape& shape) { return product(shape.begin(), shape.end()); }

Shape dense_strides(const Shape& shape) {
  Shape strides = shape;
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

bool is_dense(const Shape& shape, const Shape& strides) {
  int64_t expected = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != expected) return element_count(shape) == 0;
    expected *= shape[axis];
  }
  return true;
}

int64_t elements_spanned(const Shape& shape, const Shape& strides) {
  if (element_count(shape) == 0) return 0;
  int64_t span = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) span += (shape[axis] - 1) * strides[axis];
  return span;
}

bool has_nested_axes(const Shape& shape, const Shape& strides) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    Shape inner = shape;
    for (size_t other = 0; other < shape.size(); ++other) {
      if (other == axis || strides[other] > strides[axis]) inner[other] = 1;
    }
    if (strides[axis] < elements_spanned(inner, strides)) return false;
  }
  return true;
}

Shape reversed(const Shape& shape) {
  Shape result;
  for (size_t axis = shape.size(); axis-- > 0;) result.push_back(shape[axis]);
  return result;
}

Shape with_size(Shape shape, int axis, int64_t size) {
  shape[axis] = size;
  return shape;
}

Shape with_axis(const Shape& shape, int axis, int64_t size) {
  Shape result = shape;
  result.push_back(size);
  std::rotate(&result[axis], &result[shape.size()], &result[shape.size()] + 1);
  return result;
}

Shape without_axis(const Shape& shape, int axis) {
  Shape result;
  for (const int64_t& size : shape) {
    if (&size != shape.begin() + axis) result.push_back(size);
  }
  return result;
}

AxisSplit split_at(const Shape& shape, int axis) {
  return {.outer = product(shape.begin(), shape.begin() + axis),
          .length = shape[axis],
          .inner = product(shape.begin() + axis + 1, shape.end())};
}

std::optional<Shape> reshaped_strides(const Shape& shape, const Shape& strides, const Shape& target) {
  if (is_dense(shape, strides)) return dense_strides(target);

  // From the fastest axis up, each target axis is cut from a run of evenly spaced elements.
  Shape result = target;
  size_t unused = shape.size();
  int64_t run_length = 1;
  int64_t run_stride = 1;
  for (size_t axis = target.size(); axis-- > 0;) {
    while (run_length % target[axis] != 0) {
      --unused;
      if (shape[unused] == 1) continue;
      if (run_length == 1) run_stride = strides[unused];
      if (strides[unused] != run_stride * run_length) return std::nullopt;
      run_length *= shape[unused];
    }
    result[axis] = run_stride;
    run_stride *= target[axis];
    run_length /= target[axis];
  }
  return result;
}

std::optional<Shape> broadcast_strides(const Shape& shape, const Shape& strides, const Shape& target) {
  if (shape.size() > target.size()) return std::nullopt;
  const size_t added = target.size() - shape.size();
  Shape result = target;
  for (size_t axis = 0; axis < target.size(); ++axis) {
    const int64_t size = axis < added ? 1 : shape[axis - added];
    if (size != 1 && size != target[axis]) return std::nullopt;
    result[axis] = size == 1 ? 0 : strides[axis - added];
  }
  return result;
}

}  // namespace backreel::detail
