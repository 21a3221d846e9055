#include <backreel/autograd.h>

#include <algorithm>
#include <numeric>

#include "autograd/accumulated_grad.h"
#include "autograd/grad_mode.h"
#include "autograd/record_one.h"
#include "autograd/tape.h"
#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/storage_observer.h"
#include "core/tensor/tensor_impl.h"
#include "ops/reduce/sums.h"

namespace backreel {
namespace {

using namespace detail;

void set_view_info(const Tensor& tracked, ViewInfo view_info) {
  TensorImpl::of(tracked).source.record->view_info = std::make_unique<ViewInfo>(std::move(view_info));
}

Tensor reshaped(const Checks& check, const Tensor& x, const Shape& shape) {
  const Span span(check.op());
  const std::optional<Shape> strides = reshaped_strides(x.shape(), x.strides(), shape);
  Tensor view = strides ? view_of(x, shape, *strides) : view_of(copy_of(x), shape, dense_strides(shape));
  if (!is_tracked(x)) return view;

  view = record_one(check.op(), {x}, std::move(view), {}, [](const BackwardContext& context) -> Tensors {
    return {context.grad().reshape(context.shape(0))};
  });
  ViewInfo view_info = view_info_of(x);
  if (const std::optional<Shape> in_base = reshaped_strides(x.shape(), view_info.strides, shape)) {
    set_view_info(view, {std::move(view_info.base), *in_base, view_info.offset});
  }
  return view;
}

Tensor permuted(const Checks& check, const Tensor& x, const std::vector<int>& axes) {
  const Span span(check.op());
  const auto in_order = [&axes](const Shape& entries) {
    Shape result;
    for (const int axis : axes) result.push_back(entries[axis]);
    return result;
  };
  Tensor view = view_of(x, in_order(x.shape()), in_order(x.strides()));
  if (!is_tracked(x)) return view;

  std::vector<int> inverse(axes.size());
  for (int i = 0; i < x.dim(); ++i) inverse[axes[i]] = i;
  view = record_one(
      check.op(), {x}, std::move(view), {},
      [inverse](const BackwardContext& context) -> Tensors { return {context.grad().permute(inverse)}; });
  ViewInfo view_info = view_info_of(x);
  set_view_info(view, {std::move(view_info.base), in_order(view_info.strides), view_info.offset});
  return view;
}

// The gradient is added straight into the accumulated gradient of the base tensor, so that many views cost no
// more than their own elements. Parts that make up their base are left to `Partitions`.
Tensor record_part(const Checks& check, Tensor view, ViewInfo view_info) {
  const auto backward = [strides = view_info.strides,
                         offset = view_info.offset](const BackwardContext& context) -> Tensors {
    const Tensor& grad = context.grad();
    const Tensor accumulated = take_reusable_accumulated_grad(context, 0);
    const Tensor sum = accumulated.defined()
                           ? accumulated
                           : filled(context.shape(0), accumulation_dtype(context, 0), grad.device(), 0);
    const Tensor part = view_of(sum, grad.shape(), strides, offset);
    accumulated.defined() ? add_into(part, part, grad) : copy_into(part, grad);
    return {sum};
  };
  // A record takes nothing from its input but the edge.
  const Tensor base = view.detach();
  TensorImpl::of(base).requires_grad = true;
  TensorImpl::of(base).source = view_info.base;
  view = record_one(check.op(), {base}, std::move(view), {}, backward);
  view_info.is_part = true;
  set_view_info(view, std::move(view_info));
  return view;
}

// Slices an axis from `first`, or selects if `shape` lacks the axis.
Tensor part_of(const Checks& check, const Tensor& x, int axis, int64_t first, const Shape& shape) {
  const Span span(check.op());
  const auto kept = [&](const Shape& strides) {
    return shape.size() == strides.size() ? strides : without_axis(strides, axis);
  };
  notify_scalars(first);
  Tensor view = view_of(x, shape, kept(x.strides()), first * x.strides()[axis]);
  if (!is_tracked(x)) return view;

  const ViewInfo whole = view_info_of(x);
  return record_part(check, std::move(view),
                     {whole.base, kept(whole.strides), whole.offset + (first * whole.strides[axis])});
}

Tensor copied(const Checks& check, const Tensor& x, DType dtype, Device device) {
  const Span span(check.op());
  Tensor copy = copy_of(x, dtype, device);
  // f8 is too coarse to carry a gradient, so a backward through it is refused, not rounded away.
  if (is_floating_point(dtype) && !is_arithmetic_float(dtype)) {
    return record(message("the cast to ", dtype), {.inputs = {x}, .outputs = {std::move(copy)}})[0];
  }
  // A copy of a slice is itself a part, so that a kernel can write its gradient in place.
  if (is_tracked(x) && dtype == x.dtype() && device == x.device()) {
    const ViewInfo* view_info = TensorImpl::of(x).source.record->view_info.get();
    if (view_info != nullptr && view_info->is_part) return record_part(check, std::move(copy), *view_info);
  }
  const auto backward = [source = x.device()](const BackwardContext& context) -> Tensors {
    const Tensor& grad = context.grad();
    const DType sum_dtype = grad.dtype() == f32 ? accumulation_dtype(context, 0) : context.grad_dtype(0);
    return {grad.dtype() == sum_dtype && grad.device() == source ? grad : copy_of(grad, sum_dtype, source)};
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
  return part_of(check, *this, axis, first, with_size(shape(), axis, length));
}

Tensor Tensor::select(int dim, int64_t index) const {
  constexpr Checks check("select");
  const int axis = check.axis(dim, *this);
  const int64_t extent = size(axis);
  check.that(index >= -extent && index < extent, "the index must lie within axis ", axis, " of ",
             about(*this), ", but is ", index);
  return part_of(check, *this, axis, index < 0 ? index + extent : index, without_axis(shape(), axis));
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
