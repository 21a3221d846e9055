#include <backreel/autograd.h>
#include <backreel/nn.h>

#include "autograd/accumulated_grad.h"
#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/rows.h"
#include "ops/nn/rms_norm_params.h"

namespace backreel {

using namespace detail;

Tensor rms_norm(const Tensor& x, const Tensor& gain, double eps) {
  constexpr Checks check("rms_norm");
  const Span span(check.op());
  check.floating("x", x);
  check.parameter("x", x, "gain", gain);
  check.that(x.dim() > 0, "x must have an axis, but is ", about(x));
  check.that(gain.shape() == Shape{x.size(-1)}, "gain must be [", x.size(-1), "] for x ", about(x),
             ", but is ", about(gain));
  check.that(eps >= 0, "eps must be 0 or more, but is ", eps);
  notify_scalars(eps);

  const Tensor dense_x = aligned(x);
  const Tensor dense_gain = aligned(gain);
  const Tensor out = allocate_like(x, x.shape());
  for_each_row(
      x, RmsNorm{{x.dtype(), gain.dtype(), dense_x.raw_data(), dense_gain.raw_data(), eps}, out.raw_data()});

  const auto backward = [eps](const BackwardContext& context) -> Tensors {
    const Tensor in = aligned(context.saved(0));
    const Tensor gains = aligned(context.saved(1));
    const Tensor dy = aligned(context.grad());
    const Tensor accumulated = aligned(take_accumulated_grad(context, 0));
    const Tensor dx = context.needs(0) ? allocate_like(in, in.shape()) : Tensor{};
    const Tensor d_gain = gradient_by_column(context, 1, in);
    for_each_row(in, RmsNormGradient{{in.dtype(), gains.dtype(), in.raw_data(), gains.raw_data(), eps},
                                     dy.raw_data(),
                                     data_or_null(accumulated),
                                     data_or_null(dx),
                                     column_sums_in(d_gain)});
    return {dx, d_gain};
  };
  return record(check.op(),
                {.inputs = {x, gain}, .outputs = {out}, .saved = {x, gain}, .backward = backward})[0];
}

}  // namespace backreel
