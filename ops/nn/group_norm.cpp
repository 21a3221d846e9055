#include <backreel/autograd.h>
#include <backreel/nn.h>

#include "autograd/accumulated_grad.h"
#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/rows.h"
#include "ops/nn/group_norm_params.h"

namespace backreel {
namespace {

using namespace detail;

void check_weight(const Checks& check, const Tensor& x, std::string_view role, const Tensor& weight) {
  if (!weight.defined()) return;
  check.parameter("x", x, role, weight);
  check.that(weight.shape() == Shape{x.size(-1)}, role, " must be [", x.size(-1), "] for x ", about(x),
             ", but is ", about(weight));
}

Tensor gains_in(DType dtype, const Tensor& gain, const Tensor& x) {
  return gain.defined() ? aligned(dense(gain, dtype)) : filled({x.size(-1)}, dtype, x.device(), 1);
}

template <class Functor>
void for_each_group(const Tensor& x, const Functor& functor) {
  const int64_t width = x.size(-1) / functor.weight_rows;
  if (width > 0) for_each_row(x.device(), x.numel() / width, width, functor);
}

// In a pass of its own: a second set of column sums would not fit in a GPU's registers.
Tensor bias_gradient(const BackwardContext& context, const Tensor& dy) {
  Tensor sums = gradient_by_column(context, 2, dy);
  if (sums.defined() && dy.numel() > 0) {
    const Sum sum{
        .dtype = dy.dtype(), .in = dy.raw_data(), .out_dtype = sums.dtype(), .out = sums.raw_data()};
    launch(dy.device(), ReduceParams<Sum>{sum, 1, dy.numel() / sums.numel(), sums.numel()});
  }
  return sums;
}

Tensors group_norm_backward(const BackwardContext& context, int64_t groups, double eps) {
  const Tensor dy = aligned(context.grad());
  const Tensor accumulated = aligned(take_accumulated_grad(context, 0));
  const Tensor dx = context.needs(0) ? allocate_like(dy, dy.shape()) : Tensor{};
  const Tensor d_gain = gradient_by_column(context, 1, dy);
  if (dx.defined() || d_gain.defined()) {
    const Tensor x = aligned(context.saved(0));
    const Tensor& gain = context.saved(1);
    const Tensor gains = gains_in((gain.defined() ? gain : x).dtype(), gain, x);
    for_each_group(x,
                   GroupNormGradient{{x.dtype(), gains.dtype(), groups, x.raw_data(), gains.raw_data(), eps},
                                     dy.raw_data(),
                                     data_or_null(accumulated),
                                     data_or_null(dx),
                                     column_sums_in(d_gain)});
  }
  return {dx, d_gain, bias_gradient(context, dy)};
}

Tensor normalize_groups(const Checks& check, const Tensor& x, int64_t groups, const Tensor& gain,
                        const Tensor& bias, double eps) {
  const Span span(check.op());
  check.floating("x", x);
  check.that(x.dim() > 0, "x must have an axis, but is ", about(x));
  check.that(groups > 0 && x.size(-1) % groups == 0,
             "groups must be 1 or more and divide the last axis of x ", about(x), ", but is ", groups);
  check_weight(check, x, "gain", gain);
  check_weight(check, x, "bias", bias);
  check.that(eps >= 0, "eps must be 0 or more, but is ", eps);
  notify_scalars(groups, eps);

  // The kernels take one dtype for both.
  const auto is_f32 = [](const Tensor& weight) { return weight.defined() && weight.dtype() == f32; };
  const DType weight_dtype = is_f32(gain) || is_f32(bias) ? f32 : x.dtype();
  const Tensor in = aligned(x);
  const Tensor gains = gains_in(weight_dtype, gain, x);
  const Tensor biases = bias.defined() ? aligned(dense(bias, weight_dtype)) : bias;
  const Tensor out = allocate_like(x, x.shape());
  for_each_group(x, GroupNorm{{x.dtype(), weight_dtype, groups, in.raw_data(), gains.raw_data(), eps},
                              data_or_null(biases),
                              out.raw_data()});

  const auto backward = [groups, eps](const BackwardContext& context) {
    return group_norm_backward(context, groups, eps);
  };
  return record(check.op(),
                {.inputs = {x, gain, bias}, .outputs = {out}, .saved = {x, gain}, .backward = backward})[0];
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Tensor& gain, const Tensor& bias, double eps) {
  return normalize_groups(Checks("layer_norm"), x, 1, gain, bias, eps);
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& gain, const Tensor& bias, double eps) {
  return normalize_groups(Checks("group_norm"), x, groups, gain, bias, eps);
}

}  // namespace backreel
