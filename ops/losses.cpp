#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/nn.h>
#include <backreel/reductions.h>

#include "copy.h"
#include "cross_entropy_kernel.h"
#include "index_argument.h"
#include "rows.h"
#include "span.h"
#include "sums.h"
#include "tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks kCrossEntropy("cross_entropy");

// The kernels' view of the arguments, with the tensors that keep it valid.
struct Classification {
  Classification(const Tensor& given_logits, const Tensor& given_targets)
      : logits(aligned(given_logits)),
        argument(kCrossEntropy, "targets", given_targets, logits.device()),
        targets(argument.bounded<Targets>(logits.size(1),
                                          "targets must be from 0 to {}, but targets[{}] is {}")) {}

  Tensor logits;
  IndexArgument argument;
  Targets targets;
};

Tensors cross_entropy_backward(const BackwardContext& context) {
  const Classification inputs(context.saved(0), context.saved(1));
  const Tensor& logits = inputs.logits;
  const Tensor grad = allocate_like(logits, logits.shape());
  for_each_row(logits, CrossEntropyGradient{.dtype = logits.dtype(),
                                            .logits = logits.raw_data(),
                                            .targets = inputs.targets,
                                            .normalisers = context.saved(2).raw_data(),
                                            .totals = context.saved(3).data<double>(),
                                            .grad_loss = context.grad().raw_data(),
                                            .grad_logits = grad.raw_data()});
  return {grad};
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& targets) {
  const Checks& check = kCrossEntropy;
  const Span span(check.op());
  check.floating("logits", logits);
  check.rank("logits", logits, 2, "[n, classes]");
  check.that(targets.defined() && targets.shape() == Shape{logits.size(0)}, "targets must be [n] for logits ",
             about(logits), ", but are ", about(targets));

  const Classification inputs(logits, targets);
  const Tensor terms = allocate({logits.size(0), 2}, f64, logits.device());
  const Tensor normalisers = allocate(terms.shape(), wide_dtype(logits.dtype()), logits.device());
  for_each_row(logits, CrossEntropy{.dtype = logits.dtype(),
                                    .logits = inputs.logits.raw_data(),
                                    .targets = inputs.targets,
                                    .terms = terms.data<double>(),
                                    .normalisers = normalisers.raw_data()});
  const Tensor totals = sum(terms, 0);
  const Tensor loss = (totals.select(0, 0) / totals.select(0, 1)).to(logits.dtype());
  return record(check.op(), {.inputs = {logits},
                             .outputs = {loss},
                             .saved = {logits, targets, normalisers, totals},
                             .backward = cross_entropy_backward})[0];
}

Tensor mse_loss(const Tensor& prediction, const Tensor& target) {
  constexpr Checks check("mse_loss");
  const Span span(check.op());
  check.floating("prediction", prediction);
  check.alike("prediction", prediction, "target", target);
  // Broadcasting [n] against [n, 1] would train without complaint, on the wrong loss.
  check.that(prediction.shape() == target.shape(), "shapes must be equal, but prediction is ",
             about(prediction), " and target is ", about(target));
  const DType wide = wide_dtype(prediction.dtype());
  return mean(square(prediction.to(wide) - target.to(wide))).to(prediction.dtype());
}

}  // namespace backreel
