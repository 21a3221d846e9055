#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/nn.h>
#include <backreel/router.h>
#include <backreel/topk.h>

#include <cmath>

#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "ops/common/rows.h"
#include "ops/moe/router_params.h"

namespace backreel {
namespace {

using namespace detail;

Router router_of(const Tensor& aligned_logits, const Tensor& experts, const RouteOptions& options) {
  return {.dtype = aligned_logits.dtype(),
          .logits = aligned_logits.raw_data(),
          .tokens = aligned_logits.size(0),
          .expert_count = aligned_logits.size(1),
          .choices = experts.size(1),
          .is_sigmoid = options.scores == RouterScores::sigmoid,
          .normalize = options.normalize,
          .scale = options.scale,
          .experts = experts.data<int64_t>()};
}

// The CPU has no launches to save, and topk's filter is the fastest choice there.
Tensor choose_by_topk(const Tensor& logits, int64_t choices, const RouteOptions& options) {
  const NoGrad no_grad;
  if (!options.bias.defined()) return topk(logits, choices).indices;
  const Tensor wide = logits.to(wide_dtype(logits.dtype()));
  const Tensor scores = options.scores == RouterScores::sigmoid ? sigmoid(wide) : softmax(wide, 1);
  return topk(where(wide == kMaskedLogit<double>, wide, scores + options.bias.to(wide.dtype())), choices)
      .indices;
}

Tensor logits_gradient(const BackwardContext& context, const RouteOptions& options) {
  const Tensor logits = aligned(context.saved(0));
  const Tensor& grad_weights = context.grad();
  if (grad_weights.numel() == 0) return filled(logits.shape(), logits.dtype(), logits.device(), 0);
  Tensor grad_logits = allocate_like(logits, logits.shape());
  launch(logits.device(),
         RouteGradientParams{router_of(logits, context.saved(1), options), grad_weights.raw_data(),
                             grad_weights.strides()[0], grad_weights.strides()[1], grad_logits.raw_data()});
  return grad_logits;
}

}  // namespace

Route route(const Tensor& logits, int64_t choices, const RouteOptions& options) {
  constexpr Checks check("route");
  const Span span(check.op());
  check.floating("logits", logits);
  check.rank("logits", logits, 2, "[tokens, experts]");
  const int64_t expert_count = logits.size(1);
  check.that(choices >= 0 && choices <= expert_count, "choices must be from 0 to ", expert_count,
             " for logits ", about(logits), ", but is ", choices);
  check.that(std::isfinite(options.scale), "scale must be finite, but is ", options.scale);
  if (options.bias.defined()) {
    check.parameter("logits", logits, "the bias", options.bias);
    check.that(options.bias.shape() == Shape{expert_count}, "the bias must be [", expert_count,
               "] for logits ", about(logits), ", but is ", about(options.bias));
  }
  notify_scalars(options.scores, options.normalize, options.scale);

  const Shape shape{logits.size(0), choices};
  const bool is_cpu = logits.device().is_cpu();
  const Tensor experts =
      is_cpu ? choose_by_topk(logits, choices, options) : allocate(shape, i64, logits.device());
  const Tensor weights = allocate(shape, wide_dtype(logits.dtype()), logits.device());
  if (experts.numel() > 0) {
    const Tensor aligned_logits = aligned(logits);
    const Tensor bias = is_cpu ? Tensor{} : aligned(options.bias);
    launch(logits.device(), RouteParams{router_of(aligned_logits, experts, options), data_or_null(bias),
                                        bias.defined() ? bias.dtype() : f32, weights.raw_data()});
  }
  // Backward needs no bias, so a training step may update it beforehand.
  const RouteOptions unbiased{
      .scores = options.scores, .normalize = options.normalize, .scale = options.scale};
  const auto backward = [unbiased](const BackwardContext& context) -> Tensors {
    return {logits_gradient(context, unbiased)};
  };
  return {
      .experts = experts,
      .weights = record(
          check.op(),
          {.inputs = {logits}, .outputs = {weights}, .saved = {logits, experts}, .backward = backward})[0]};
}

}  // namespace backreel
