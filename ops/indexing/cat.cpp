#include <backreel/autograd.h>
#include <backreel/indexing.h>

#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/elementwise/scalars.h"

namespace backreel {
namespace {

using namespace detail;

void check_joinable(const Checks& check, const Tensors& tensors) {
  check.that(!tensors.empty(), "there must be a tensor to join, but the list is empty");
  for (size_t i = 0; i < tensors.size(); ++i) {
    check.that(tensors[i].defined(), "tensors[", i, "] is undefined");
    check.that(tensors[i].dtype() == tensors[0].dtype() && tensors[i].device() == tensors[0].device(),
               "all must have the same dtype and device, but tensors[0] is ", about(tensors[0]),
               " and tensors[", i, "] is ", about(tensors[i]));
  }
}

Tensors with_scalars_promoted(Tensors tensors) {
  for (const Tensor& other : tensors) {
    if (are_mixed_scalars(tensors[0], other)) tensors[0] = promoted(tensors[0], other);
  }
  for (Tensor& tensor : tensors) {
    if (are_mixed_scalars(tensor, tensors[0])) tensor = promoted(tensor, tensors[0]);
  }
  return tensors;
}

Tensor join(const Checks& check, const Tensors& tensors, int axis) {
  const Shape others = with_size(tensors[0].shape(), axis, 0);
  Shape shape = others;
  std::vector<int64_t> starts{0};
  for (const Tensor& tensor : tensors) {
    check.that(tensor.shape().size() == others.size() && with_size(tensor.shape(), axis, 0) == others,
               "shapes may differ only along axis ", axis, ", but there are ", about(tensors[0]), " and ",
               about(tensor));
    shape[axis] += tensor.size(axis);
    check.size(shape);
    starts.push_back(shape[axis]);
  }

  const Tensor out = allocate_like(tensors[0], shape);
  const auto part = [axis, starts](const Tensor& whole, size_t i) {
    return narrow(whole, axis, starts[i], starts[i + 1] - starts[i]);
  };
  for (size_t i = 0; i < tensors.size(); ++i) copy_into(part(out, i), tensors[i]);

  const auto backward = [part, count = tensors.size()](const BackwardContext& context) {
    Tensors grads;
    for (size_t i = 0; i < count; ++i) grads.push_back(part(context.grad(), i));
    return grads;
  };
  return record(check.op(), {.inputs = tensors, .outputs = {out}, .backward = backward})[0];
}

}  // namespace

Tensor cat(const Tensors& tensors, int dim) {
  constexpr Checks check("cat");
  const Span span(check.op());
  check_joinable(check, tensors);
  return join(check, tensors, check.axis(dim, tensors[0]));
}

Tensor stack(const Tensors& tensors, int dim) {
  constexpr Checks check("stack");
  const Span span(check.op());
  Tensors slices = with_scalars_promoted(tensors);
  check_joinable(check, slices);
  const int axis = check.axis(dim, tensors[0], 1);
  for (Tensor& slice : slices) {
    check.that(slice.shape() == tensors[0].shape(), "shapes must be equal, but there are ", about(tensors[0]),
               " and ", about(slice));
    slice = slice.unsqueeze(axis);
  }
  return join(check, slices, axis);
}

}  // namespace backreel
