#include <backreel/autograd.h>
#include <backreel/token_shift.h>

#include "autograd/grad_mode.h"
#include "core/profiler/span.h"
#include "ops/common/rows.h"
#include "ops/common/sequences_argument.h"
#include "ops/token_shift/token_mix_params.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("token_mix");

Tensors token_mix_backward(const BackwardContext& context) {
  const Tensor dy = aligned(context.grad());
  const Tensor x = aligned(context.saved(0));
  const Tensor mu = aligned(context.saved(1));
  const SequencesArgument argument(check, dy, context.saved(2));
  const Tensor dx = context.needs(0) ? allocate_like(dy, dy.shape()) : Tensor{};
  const Tensor d_mu = gradient_by_column(context, 1, dy);
  for_each_row(
      dy, TokenMixGradient{{dy.dtype(), mu.dtype(), argument.sequences(), data_or_null(x), mu.raw_data()},
                           dy.raw_data(),
                           data_or_null(dx),
                           column_sums_in(d_mu)});
  return {dx, d_mu};
}

}  // namespace

Tensor token_mix(const Tensor& x, const Tensor& mu, const Tensor& cu_seqlens) {
  const Span span(check.op());
  check_sequences(check, x, cu_seqlens);
  check.parameter("x", x, "mu", mu);
  check.that(mu.shape() == Shape{x.size(2)}, "mu must be [", x.size(2), "] for x ", about(x), ", but is ",
             about(mu));

  const Tensor dense_x = aligned(x);
  const Tensor dense_mu = aligned(mu);
  const SequencesArgument argument(check, x, cu_seqlens);
  const Tensor out = allocate_like(x, x.shape());
  for_each_row(
      x, TokenMix{{x.dtype(), mu.dtype(), argument.sequences(), dense_x.raw_data(), dense_mu.raw_data()},
                  out.raw_data()});
  return record(check.op(), {.inputs = {x, mu},
                             .outputs = {out},
                             .saved = {keep_for(mu, x), mu, cu_seqlens},
                             .backward = token_mix_backward})[0];
}

}  // namespace backreel
