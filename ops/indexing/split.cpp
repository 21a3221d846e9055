#include <backreel/autograd.h>
#include <backreel/indexing.h>

#include <algorithm>
#include <utility>

#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;

// Consecutive parts of an axis. They share one record, whose rule writes each element once. As slices, each
// would be added to zeros, and in f32 beside 16 bits.
struct Parts {
  int axis;
  std::vector<int64_t> sizes;
  bool drops_axis = false;

  Tensors of(const Tensor& whole) const {
    Tensors parts;
    int64_t first = 0;
    for (const int64_t size : sizes) {
      const auto kept = [&](const Shape& entries) {
        return drops_axis ? without_axis(entries, axis) : entries;
      };
      parts.push_back(view_of(whole, kept(with_size(whole.shape(), axis, size)), kept(whole.strides()),
                              first * whole.strides()[axis]));
      first += size;
    }
    return parts;
  }
};

bool is_same_view(const Tensor& a, const Tensor& b) {
  const TensorImpl& first = TensorImpl::of(a);
  const TensorImpl& second = TensorImpl::of(b);
  return first.storage == second.storage && first.offset == second.offset && first.strides == second.strides;
}

// An undefined gradient stands for zeros.
Tensor joined(const Parts& parts, const Tensors& grads, const Shape& shape) {
  const bool has_all = std::ranges::all_of(grads, &Tensor::defined);
  const Tensor& any = *std::ranges::find_if(grads, &Tensor::defined);
  // The rules of `swiglu` and `cat` leave them side by side.
  if (Tensor in_place = view_of(any, shape, dense_strides(shape));
      has_all && std::ranges::equal(parts.of(in_place), grads, is_same_view)) {
    return in_place;
  }
  Tensor whole = has_all ? allocate_like(any, shape) : filled(shape, any.dtype(), any.device(), 0);
  const Tensors destinations = parts.of(whole);
  for (size_t i = 0; i < grads.size(); ++i) {
    if (grads[i].defined()) copy_into(destinations[i], grads[i]);
  }
  return whole;
}

Tensors divided(const Checks& check, const Tensor& x, const Parts& parts) {
  const Span span(check.op());
  if (parts.sizes.empty()) return {};
  const auto backward = [parts](const BackwardContext& context) -> Tensors {
    Tensors grads;
    for (size_t i = 0; i < parts.sizes.size(); ++i) grads.push_back(context.grad(i));
    return {joined(parts, grads, context.shape(0))};
  };
  return record(check.op(), {.inputs = {x}, .outputs = parts.of(x), .backward = backward});
}

}  // namespace

Tensors unbind(const Tensor& x, int dim) {
  constexpr Checks check("unbind");
  const int axis = check.axis(dim, x);
  return divided(check, x,
                 {.axis = axis, .sizes = std::vector<int64_t>(x.size(axis), 1), .drops_axis = true});
}

Tensors split(const Tensor& x, int64_t size, int dim) {
  constexpr Checks check("split");
  const int axis = check.axis(dim, x);
  check.that(size > 0, "size must be 1 or more, but is ", size);
  std::vector<int64_t> sizes(x.size(axis) / size, size);
  if (const int64_t rest = x.size(axis) % size; rest > 0 || sizes.empty()) sizes.push_back(rest);
  return divided(check, x, {.axis = axis, .sizes = std::move(sizes)});
}

Tensors split(const Tensor& x, const std::vector<int64_t>& sizes, int dim) {
  constexpr Checks check("split");
  const int axis = check.axis(dim, x);
  int64_t rest = x.size(axis);
  for (const int64_t size : sizes) rest = size >= 0 && size <= rest ? rest - size : -1;
  if (rest != 0) {
    check.fail("sizes must be 0 or more and add up to ", x.size(axis), " for dim ", dim, " of ", about(x),
               ", but are ", format_shape(sizes));
  }
  return divided(check, x, {.axis = axis, .sizes = sizes});
}

Tensors split(const Tensor& x, std::initializer_list<int64_t> sizes, int dim) {
  return split(x, std::vector(sizes), dim);
}

}  // namespace backreel
