#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/reductions.h>
#include <backreel/rope.h>

#include <algorithm>
#include <cmath>

#include "autograd/accumulated_grad.h"
#include "autograd/grad_mode.h"
#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/index_argument.h"
#include "ops/nn/rope_params.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("rope");

void check_arguments(const Tensor& x, const Tensor& positions, const RopeOptions& options) {
  check.floating("x", x);
  check.rank("x", x, 4, "[B, T, H, D]");
  check.defined("positions", positions);
  check.that(positions.shape() == Shape{x.size(1)} || positions.shape() == Shape{x.size(0), x.size(1)},
             "positions must be [T] or [B, T] for x [B, T, H, D] ", about(x), ", but is ", about(positions));
  const Tensor& frequencies = options.frequencies;
  if (!frequencies.defined()) {
    check.that(x.size(3) % 2 == 0, "D must be even unless frequencies are given, but x is ", about(x));
    check.that(options.theta > 0 && std::isfinite(options.theta),
               "theta must be positive and finite, but is ", options.theta);
    return;
  }
  check.floating("frequencies", frequencies);
  check.that(frequencies.dim() == 1 && frequencies.size(0) <= x.size(3) / 2,
             "frequencies must be [n], with n at most D / 2 for x ", about(x), ", but is ",
             about(frequencies));
  if (!frequencies.device().is_cpu() || is_tracked(frequencies)) {
    check.same_device("x", x, "frequencies", frequencies);
  }
}

Tensor rotate(const Tensor& x, const Tensor& positions, const RopeOptions& options, bool inverse,
              Tensor out = {}) {
  const IndexArgument indices(check, "positions", positions, x.device());
  if (!out.defined()) out = allocate_like(x, x.shape());
  if (out.numel() == 0) return out;

  const Tensor in = x.strides()[3] == 1 ? x : copy_of(x);
  const Tensor& given = options.frequencies;
  const Tensor frequencies = given.defined() ? dense(given, wide_dtype(given.dtype()), x.device()) : given;
  const int64_t pairs = given.defined() ? given.size(0) : x.size(3) / 2;
  launch(x.device(), RopeParams{.dtype = x.dtype(),
                                .x = Heads::of(in),
                                .out = Heads::of(out),
                                .batch = x.size(0),
                                .length = x.size(1),
                                .heads = x.size(2),
                                .width = x.size(3),
                                .pairs = pairs,
                                .interleaved = options.interleaved,
                                .inverse = inverse,
                                .positions = indices.view(),
                                .positions_stride = positions.dim() == 2 ? x.size(1) : 0,
                                .frequencies = data_or_null(frequencies),
                                .has_f64_frequencies = given.defined() && given.dtype() == f64,
                                .theta = options.theta,
                                .ratio = std::pow(options.theta, -2 / static_cast<double>(x.size(3)))});
  return out;
}

// An angle's gradient is the cross product of its pair with that pair's gradient. Frequencies are seldom
// learned, so this has no kernel of its own.
Tensor frequencies_gradient(const Tensor& dy, const Tensor& x, const Tensor& positions,
                            const RopeOptions& options) {
  const int64_t pairs = options.frequencies.size(0);
  const auto member = [&](const Tensor& features, int64_t which) {
    if (!options.interleaved) return features.slice(3, which * pairs, (which + 1) * pairs);
    return features.slice(3, 0, 2 * pairs)
        .reshape({x.size(0), x.size(1), x.size(2), pairs, 2})
        .select(4, which);
  };
  const Tensor in = x.to(f64);
  const Tensor dx = rotate(dy.to(f64), positions, options, true);
  const Tensor d_angles = sum((member(in, 0) * member(dx, 1)) - (member(in, 1) * member(dx, 0)), 2);
  return sum(sum(d_angles * positions.to(x.device()).to(f64).unsqueeze(-1), 0), 0);
}

}  // namespace

Tensor rope(const Tensor& x, const Tensor& positions, const RopeOptions& options) {
  const Span span(check.op());
  check_arguments(x, positions, options);
  notify_scalars(options.theta, options.interleaved);

  const auto backward = [theta = options.theta,
                         interleaved = options.interleaved](const BackwardContext& context) {
    const RopeOptions saved{.theta = theta, .interleaved = interleaved, .frequencies = context.saved(1)};
    Tensors grads(2);
    if (context.needs(0)) {
      grads[0] =
          rotate(context.grad(), context.saved(0), saved, true, allocate_grad(context, 0, context.grad()));
    }
    if (context.needs(1)) {
      grads[1] = frequencies_gradient(context.grad(), context.saved(2), context.saved(0), saved)
                     .to(context.grad_dtype(1));
    }
    return grads;
  };
  return record(check.op(), {.inputs = {x, options.frequencies},
                             .outputs = {rotate(x, positions, options, false)},
                             .saved = {positions, options.frequencies, keep_for(options.frequencies, x)},
                             .backward = backward})[0];
}

}  // namespace backreel
