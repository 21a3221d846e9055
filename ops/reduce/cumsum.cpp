#include <backreel/autograd.h>
#include <backreel/cumsum.h>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/reduce/cumsum_params.h"

namespace backreel {
namespace {

using namespace detail;

Tensor running_sums(const Tensor& x, int axis, bool reversed) {
  const Tensor in = dense(x, is_floating_point(x.dtype()) ? x.dtype() : i64);
  Tensor out = allocate_like(in, in.shape());
  if (out.numel() == 0) return out;
  const auto [outer, length, inner] = split_at(in.shape(), axis);
  launch(in.device(),
         CumsumParams{in.dtype(), outer, length, inner, reversed, in.raw_data(), out.raw_data()});
  return out;
}

}  // namespace

Tensor cumsum(const Tensor& x, int dim) {
  constexpr Checks check("cumsum");
  const Span span(check.op());
  const int axis = check.axis(dim, x);
  if (x.dtype() != boolean) check.numeric("the input", x);

  // An element is part of every sum from its own position on.
  const auto backward = [axis](const BackwardContext& context) -> Tensors {
    return {running_sums(context.grad(), axis, true)};
  };
  return record(check.op(),
                {.inputs = {x}, .outputs = {running_sums(x, axis, false)}, .backward = backward})[0];
}

}  // namespace backreel
