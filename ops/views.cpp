#include <backreel/autograd.h>

#include <algorithm>
#include <numeric>

#include "checks.h"
#include "copy.h"
#include "grad_mode.h"
#include "layout.h"
#include "record_one.h"
#include "span.h"
#include "sums.h"
#include "tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;

// For an op of one input that saves nothing. `rule` maps the output's gradient and the input's shape to the
// input's gradient.
template <class Rule>
Tensor record_view(const Checks& check, const Tensor& input, Tensor output, const Rule& rule) {
  if (!is_tracked(input)) return output;
  const auto backward = [rule](const BackwardContext& context) -> Tensors {
    return {rule(context.grad(), context.shape(0))};
  };
  return record_one(check.op(), {input}, std::move(output), {}, backward);
}

Tensor reshaped(const Checks& check, const Tensor& x, const Shape& shape) {
  const Span span(check.op());
  const std::optional<Shape> strides = reshaped_strides(x.shape(), x.strides(), shape);
  Tensor view = strides ? view_of(x, shape, *strides) : view_of(copy_of(x), shape, dense_strides(shape));
  return record_view(check, x, std::move(view),
                     [](const Tensor& grad, const Shape& from) { return grad.reshape(from); });
}

Tensor permuted(const Checks& check, const Tensor& x, const std::vector<int>& axes) {
  const Span span(check.op());
  Shape shape;
  Shape strides;
  std::vector<int> inverse(axes.size());
  for (const int axis : axes) {
    inverse[axis] = static_cast<int>(shape.size());
    shape.push_back(x.shape()[axis]);
    strides.push_back(x.strides()[axis]);
  }
  return record_view(check, x, view_of(x, shape, strides),
                     [inverse](const Tensor& grad, const Shape& /*from*/) { return grad.permute(inverse); });
}

// `cut` takes a part from a tensor of x's shape.
template <class Cut>
Tensor part_of(const Checks& check, const Tensor& x, Cut cut) {
  const Span span(check.op());
  return record_view(check, x, cut(x), [cut](const Tensor& grad, const Shape& whole) {
    Tensor padded = filled(whole, grad.dtype(), grad.device(), 0);
    copy_into(cut(padded), grad);
    return padded;
  });
}

Tensor copied(const Checks& check, const Tensor& x, DType dtype, Device device) {
  const Span span(check.op());
  Tensor copy = copy_of(x, dtype, device);
  // f8 is too coarse to carry a gradient, so a backward through it is refused, not rounded away.
  if (is_floating_point(dtype) && !is_arithmetic_float(dtype)) {
    return record(message("the cast to ", dtype), {.inputs = {x}, .outputs = {std::move(copy)}})[0];
  }
  const auto backward = [source = x.device()](const BackwardContext& context) -> Tensors {
    const Tensor& grad = context.grad();
    const DType collected = context.grad_dtype(0);
    return {grad.dtype() == collected && grad.device() == source ? grad : copy_of(grad, collected, source)};
  };
  return record_one(check.op(), {x}, std::move(copy), {}, backward);
}

}  // namespace

Tensor Tensor::to(Device device) const {
  constexpr Checks check("to");
  check.defined("the input", *this);
  return device == this->device() ? *this : copied(check, *this, dtype(), device);
}

Tensor Tensor::to(DType dtype) const {
  constexpr Checks check("to");
  check.defined("the input", *this);
  return dtype == this->dtype() ? *this : copied(check, *this, dtype, device());
}

Tensor Tensor::contiguous() const {
  constexpr Checks check("contiguous");
  check.defined("the input", *this);
  return is_contiguous() ? *this : copied(check, *this, dtype(), device());
}

Tensor Tensor::clone() const {
  constexpr Checks check("clone");
  check.defined("the input", *this);
  return copied(check, *this, dtype(), device());
}

Tensor Tensor::reshape(const Shape& shape) const {
  constexpr Checks check("reshape");
  check.defined("the input", *this);
  check.that(std::ranges::count(shape, -1) <= 1, "at most one size may be -1, but the shape is ", shape);
  const auto open_axis = static_cast<size_t>(std::ranges::find(shape, -1) - shape.begin());
  const bool infers = open_axis < shape.size();

  Shape resolved = shape;
  if (infers) resolved[open_axis] = 1;
  check.size(resolved);
  if (infers) {
    check.that(element_count(resolved) > 0, "-1 is ambiguous beside a size of 0, but the shape is ", shape);
    resolved[open_axis] = numel() / element_count(resolved);
  }
  check.that(element_count(resolved) == numel(), "the shape must hold the ", numel(), " elements of ",
             about(*this), ", but is ", shape);
  return reshaped(check, *this, resolved);
}

Tensor Tensor::squeeze() const {
  constexpr Checks check("squeeze");
  check.defined("the input", *this);
  Shape kept;
  for (const int64_t size : shape()) {
    if (size != 1) kept.push_back(size);
  }
  return reshaped(check, *this, kept);
}

Tensor Tensor::squeeze(int dim) const {
  constexpr Checks check("squeeze");
  const int axis = check.axis(dim, *this);
  return reshaped(check, *this, size(axis) == 1 ? without_axis(shape(), axis) : shape());
}

Tensor Tensor::unsqueeze(int dim) const {
  constexpr Checks check("unsqueeze");
  const int axis = check.axis(dim, *this, 1);
  return reshaped(check, *this, with_axis(shape(), axis, 1));
}

Tensor Tensor::transpose(int dim0, int dim1) const {
  constexpr Checks check("transpose");
  const int first = check.axis(dim0, *this);
  const int second = check.axis(dim1, *this);
  std::vector<int> axes(dim());
  std::iota(axes.begin(), axes.end(), 0);
  std::swap(axes[first], axes[second]);
  return permuted(check, *this, axes);
}

Tensor Tensor::permute(const std::vector<int>& dims) const {
  constexpr Checks check("permute");
  check.defined("the input", *this);
  check.that(std::ssize(dims) == dim(), "dims must list every axis of ", about(*this), ", but has ",
             dims.size(), " entries");
  std::vector<int> axes;
  for (const int dim : dims) {
    const int axis = check.axis(dim, *this);
    check.that(std::ranges::count(axes, axis) == 0, "dims must list each axis once, but repeats ", axis);
    axes.push_back(axis);
  }
  return permuted(check, *this, axes);
}

Tensor Tensor::slice(int dim, int64_t start, int64_t end) const {
  constexpr Checks check("slice");
  const int axis = check.axis(dim, *this);
  const int64_t extent = size(axis);
  const auto clip = [&](int64_t bound) {
    return std::clamp<int64_t>(bound < 0 ? bound + extent : bound, 0, extent);
  };
  const int64_t first = clip(start);
  const int64_t length = std::max<int64_t>(clip(end) - first, 0);
  return part_of(check, *this, [=](const Tensor& whole) { return narrow(whole, axis, first, length); });
}

Tensor Tensor::select(int dim, int64_t index) const {
  constexpr Checks check("select");
  const int axis = check.axis(dim, *this);
  const int64_t extent = size(axis);
  check.that(index >= -extent && index < extent, "the index must lie within axis ", axis, " of ",
             about(*this), ", but is ", index);
  const int64_t position = index < 0 ? index + extent : index;
  return part_of(check, *this, [=](const Tensor& whole) {
    return view_of(whole, without_axis(whole.shape(), axis), without_axis(whole.strides(), axis),
                   position * whole.strides()[axis]);
  });
}

Tensor Tensor::expand(const Shape& shape) const {
  constexpr Checks check("expand");
  const Span span(check.op());
  check.defined("the input", *this);
  const Shape& own = this->shape();
  Shape resolved = shape;
  for (size_t back = 1; back <= std::min(shape.size(), own.size()); ++back) {
    if (shape[shape.size() - back] == -1) resolved[shape.size() - back] = own[own.size() - back];
  }
  check.size(resolved);
  const std::optional<Shape> repeating = broadcast_strides(own, strides(), resolved);
  if (!repeating) check.fail("only sizes of 1 can grow, but ", about(*this), " was to become ", shape);
  const auto backward = [](const BackwardContext& context) -> Tensors {
    return {sum_to(context.grad(), context.shape(0), context.grad_dtype(0))};
  };
  return record_one(check.op(), {*this}, view_of(*this, resolved, *repeating), {}, backward);
}

}  // namespace backreel
