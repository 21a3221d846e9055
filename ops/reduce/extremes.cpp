#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/reductions.h>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/reduce_params.h"
#include "ops/indexing/gather.h"

namespace backreel {
namespace {

using namespace detail;

// Either max and argmax, or min and argmin. Each is along an axis or over all elements.
struct MinOrMax {
  Checks value_check, index_check;
  bool largest;

  // The axis is kept, with size 1.
  Tensor positions(const Checks& check, const Tensor& x, int axis) const {
    check.numeric("the input", x);
    const auto [outer, length, inner] = split_at(x.shape(), axis);
    check.that(length > 0, "there must be an element to choose, but the input is ", about(x));
    Tensor out = allocate(with_size(x.shape(), axis, 1), i64, x.device());
    if (out.numel() == 0) return out;
    const Tensor in = dense(x);
    const ArgExtreme search{
        .dtype = x.dtype(), .in = in.raw_data(), .out = out.data<int64_t>(), .largest = largest};
    launch(x.device(), ReduceParams<ArgExtreme>{search, outer, length, inner});
    return out;
  }

  Tensor index(const Tensor& x, int dim, bool keepdim) const {
    const Span span(index_check.op());
    const int axis = index_check.axis(dim, x);
    const Tensor found = positions(index_check, x, axis);
    return keepdim ? found : found.squeeze(axis);
  }

  Tensor index(const Tensor& x) const {
    const Span span(index_check.op());
    const NoGrad no_grad;
    return index(flattened(index_check, x), 0, false);
  }

  Extremes value(const Tensor& x, int dim, bool keepdim) const {
    const Span span(value_check.op());
    const int axis = value_check.axis(dim, x);
    const Tensor found = positions(value_check, x, axis);
    const Tensor indices = keepdim ? found : found.squeeze(axis);
    return {tracked_gather(value_check, x, axis, found, Indices::distinct_per_element, indices.shape()),
            indices};
  }

  // Ties share the gradient evenly.
  Tensor shared(const Checks& check, const Tensor& x, int dim, bool keepdim) const {
    const Span span(check.op());
    const int axis = check.axis(dim, x);
    const Tensor in = dense(x);
    const Tensor found = positions(check, in, axis);
    const Tensor extreme = gather_along(check, in, axis, found, Indices::distinct_per_element,
                                        keepdim ? found.shape() : without_axis(x.shape(), axis));
    const auto backward = [axis](const BackwardContext& context) -> Tensors {
      const Tensor& input = context.saved(0);
      const Shape kept = with_size(input.shape(), axis, 1);
      const Tensor is_nan = input != input;  // NOLINT(misc-redundant-expression)
      const Tensor ties = (input == context.saved(1).reshape(kept)) | is_nan;
      const Tensor share = context.grad().reshape(kept).to(f64) / sum(ties, axis, true).to(f64);
      return {where(ties, share.to(input.dtype()), 0)};
    };
    return record(check.op(),
                  {.inputs = {x}, .outputs = {extreme}, .saved = {x, extreme}, .backward = backward})[0];
  }

  Tensor value(const Tensor& x) const {
    const Span span(value_check.op());
    return shared(value_check, flattened(value_check, x), 0, false);
  }

  static Tensor flattened(const Checks& check, const Tensor& x) {
    check.defined("the input", x);
    return x.reshape({x.numel()});
  }
};

constexpr MinOrMax kLargest{Checks("max"), Checks("argmax"), true};
constexpr MinOrMax kSmallest{Checks("min"), Checks("argmin"), false};

}  // namespace

Tensor max(const Tensor& x) { return kLargest.value(x); }
Tensor min(const Tensor& x) { return kSmallest.value(x); }
Extremes max(const Tensor& x, int dim, bool keepdim) { return kLargest.value(x, dim, keepdim); }
Extremes min(const Tensor& x, int dim, bool keepdim) { return kSmallest.value(x, dim, keepdim); }
Tensor amax(const Tensor& x, int dim, bool keepdim) {
  return kLargest.shared(Checks("amax"), x, dim, keepdim);
}
Tensor amin(const Tensor& x, int dim, bool keepdim) {
  return kSmallest.shared(Checks("amin"), x, dim, keepdim);
}
Tensor argmax(const Tensor& x) { return kLargest.index(x); }
Tensor argmin(const Tensor& x) { return kSmallest.index(x); }
Tensor argmax(const Tensor& x, int dim, bool keepdim) { return kLargest.index(x, dim, keepdim); }
Tensor argmin(const Tensor& x, int dim, bool keepdim) { return kSmallest.index(x, dim, keepdim); }

}  // namespace backreel
