#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/nn.h>
#include <backreel/reductions.h>

#include "core/profiler/span.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/index_argument.h"
#include "ops/common/rows.h"
#include "ops/nn/cross_entropy_params.h"
#include "ops/nn/loss_terms.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks kCrossEntropy("cross_entropy");

Tensors cross_entropy_backward(const BackwardContext& context) {
  const Tensor logits = aligned(context.saved(0));
  const IndexArgument targets(kCrossEntropy, "targets", context.saved(1), logits.device());
  const Tensor& count = context.saved(3);
  const Tensor grad_loss = context.grad().to(wide_dtype(logits.dtype()));
  const Tensor grad = allocate_like(logits, logits.shape());
  for_each_row(logits,
               CrossEntropyGradient{.dtype = logits.dtype(),
                                    .logits = logits.raw_data(),
                                    .targets = bounded_targets(targets, logits.size(1)),
                                    .normalisers = context.saved(2).raw_data(),
                                    .count = count.defined() ? count.data<double>() : nullptr,
                                    .grad_loss = grad_loss.raw_data(),
                                    .grad_loss_stride = grad_loss.dim() == 1 ? grad_loss.strides()[0] : 0,
                                    .grad_logits = grad.raw_data()});
  return {grad};
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const LossOptions& options) {
  const Checks& check = kCrossEntropy;
  const Span span(check.op());
  check.floating("logits", logits);
  check.rank("logits", logits, 2, "[n, classes]");
  check.that(targets.defined() && targets.shape() == Shape{logits.size(0)}, "targets must be [n] for logits ",
             about(logits), ", but are ", about(targets));

  const Tensor dense_logits = aligned(logits);
  const IndexArgument argument(check, "targets", targets, logits.device());
  const Tensor terms = allocate({logits.size(0), 2}, f64, logits.device());
  const Tensor normalisers = allocate({logits.size(0), 3}, wide_dtype(logits.dtype()), logits.device());
  for_each_row(logits, CrossEntropy{.dtype = logits.dtype(),
                                    .logits = dense_logits.raw_data(),
                                    .targets = bounded_targets(argument, logits.size(1)),
                                    .terms = terms.data<double>(),
                                    .normalisers = normalisers.raw_data()});
  const auto [loss, count, totals] = reduce_terms(terms, logits.dtype(), options);
  return record(check.op(), {.inputs = {logits},
                             .outputs = {loss},
                             .saved = {logits, targets, normalisers, count},
                             .backward = cross_entropy_backward})[0];
}

Tensor mse_loss(const Tensor& prediction, const Tensor& target, const LossOptions& options) {
  constexpr Checks check("mse_loss");
  const Span span(check.op());
  check.floating("prediction", prediction);
  check.alike("prediction", prediction, "target", target);
  // Broadcasting [n] against [n, 1] would train without complaint, on the wrong loss.
  check.that(prediction.shape() == target.shape(), "shapes must be equal, but prediction is ",
             about(prediction), " and target is ", about(target));
  const DType wide = wide_dtype(prediction.dtype());
  Tensor loss = square(prediction.to(wide) - target.to(wide));
  if (options.reduction != Reduction::none) {
    loss = options.reduction == Reduction::mean && loss.numel() > 0 ? mean(loss) : sum(loss);
  }
  return loss.to(loss_dtype(prediction.dtype(), options));
}

}  // namespace backreel
