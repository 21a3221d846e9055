// The logits are formed a chunk of rows at a time. One pass turns a chunk into its loss terms and its
// gradient, and two more GEMMs give its share of the inputs' gradients. Those of a mean or a sum depend on
// the loss's gradient only by a factor, so forward forms them and backward scales them.
#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/linear_cross_entropy.h>
#include <backreel/passes.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <limits>
#include <memory>
#include <optional>
#include <utility>

#include "autograd/accumulated_grad.h"
#include "autograd/apply_rule.h"
#include "autograd/grad_mode.h"
#include "autograd/recompute/segment.h"
#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/runtime/capture.h"
#include "core/tensor/apply.h"
#include "core/tensor/tensor_impl.h"
#include "ops/gemm/gemm.h"
#include "ops/nn/head_plan.h"
#include "ops/nn/linear_cross_entropy_params.h"
#include "ops/nn/loss_terms.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("linear_cross_entropy");

// Each has an entry for x, and one for the weight.
using Wanted = std::array<bool, 2>;
using Gradients = std::array<Tensor, 2>;

struct Head {
  Tensor terms;     // As CrossEntropy writes them.
  Gradients grads;  // In the wide dtype. The weight's has rows for the padding.
};

Tensor padded_with_zeros(const Tensor& weight, int64_t classes) {
  const int64_t given = weight.size(0);
  // A GEMM would copy a weight of other strides for each chunk.
  if (classes == given) return transposed(weight).is_contiguous() ? weight : dense(weight);
  Tensor padded = allocate_like(weight, {classes, weight.size(1)});
  copy_into(narrow(padded, 0, 0, given), weight);
  fill(narrow(padded, 0, given, classes - given), 0);
  return padded;
}

// `grad_terms` is in the wide dtype, and [n] or one for all. It is undefined if no gradient is wanted.
Head run_head(const Tensor& x, const Tensor& weight, const Tensor& targets, const Tensor& grad_terms,
              Wanted wanted) {
  const int64_t rows = x.size(0);
  const int64_t classes = weight.size(0);
  const Device device = x.device();
  const DType wide = wide_dtype(x.dtype());
  const IndexArgument argument(check, "targets", targets, device);
  const BoundedIndices indices = bounded_targets(argument, classes).classes;
  const auto [chunk_rows, padded_classes] =
      HeadPlan::of(rows, classes, x.dtype(), device.is_cuda(), kernel_override);
  check.size({chunk_rows, padded_classes});

  const Tensor padded = padded_with_zeros(weight, padded_classes);
  const Tensor terms = allocate({rows, 2}, f64, device);
  const Tensor dx = wanted[0] ? allocate(x.shape(), wide, device) : Tensor{};
  const Tensor dweight = wanted[1] ? allocate(padded.shape(), wide, device) : Tensor{};
  if (wanted[1] && rows == 0) fill(dweight, 0);
  const Tensor buffer = allocate_like(x, {chunk_rows, padded_classes});
  const Tensor normalisers = allocate({chunk_rows, 3}, wide, device);

  for (int64_t first = 0; first < rows; first += chunk_rows) {
    const int64_t count = std::min(chunk_rows, rows - first);
    const auto chunk_of = [&](const Tensor& whole) { return narrow(whole, 0, first, count); };
    const Tensor logits = narrow(buffer, 0, 0, count);
    gemm_into(logits, chunk_of(x), transposed(padded));
    fill(narrow(logits, 1, classes, padded_classes - classes), -std::numeric_limits<double>::infinity());

    const bool by_row = grad_terms.defined() && grad_terms.dim() == 1;
    launch(device,
           CrossEntropyInPlaceParams{.dtype = x.dtype(),
                                     .logits = logits.raw_data(),
                                     .targets = {indices, first},
                                     .terms = chunk_of(terms).data<double>(),
                                     .normalisers = normalisers.raw_data(),
                                     .grad_loss = data_or_null(by_row ? chunk_of(grad_terms) : grad_terms),
                                     .grad_loss_stride = by_row ? grad_terms.strides()[0] : 0,
                                     .rows = count,
                                     .width = padded_classes});
    if (wanted[0]) gemm_into(chunk_of(dx), logits, padded);
    if (wanted[1]) {
      // An ignored row's gradient is zero, but zero times NaN is not.
      const Tensor counted = where(narrow(chunk_of(terms), 1, 1, 1) > 0, chunk_of(x), 0);
      gemm_into(dweight, transposed(logits), counted, first > 0 ? dweight : Tensor{});
    }
  }
  return {terms, {dx, dweight}};
}

// The factor by which the gradients of a mean or a sum are formed too large. Among many classes most
// probabilities would be subnormal in f16.
double headroom(DType dtype) { return dtype == f16 ? 0x1p15 : 1; }

Head run_head_for_total(const Tensor& x, const Tensor& weight, const Tensor& targets, Wanted wanted) {
  const bool any = wanted[0] || wanted[1];
  const Tensor grad_terms =
      any ? filled({}, wide_dtype(x.dtype()), x.device(), headroom(x.dtype())) : Tensor{};
  return run_head(x, weight, targets, grad_terms, wanted);
}

// What forward formed, for one backward pass to overwrite. Any other pass forms the same bits again.
class FormedGradients {
 public:
  explicit FormedGradients(Gradients grads) : grads_(std::move(grads)) {}

  // A graph may not overwrite what it does not form again in each replay.
  std::optional<Gradients> take() {
    if (capture_ != Capture::in_progress() || is_taken_.exchange(true)) return std::nullopt;
    return std::move(grads_);
  }

 private:
  Gradients grads_;
  const Capture* capture_ = Capture::in_progress();
  std::atomic<bool> is_taken_ = false;
};

Tensors head_backward(const BackwardContext& context, FormedGradients* formed) {
  const Tensor& x = context.saved(0);
  const Tensor& weight = context.saved(1);
  const Tensor& targets = context.saved(2);
  const Tensor& count = context.saved(3);
  const DType wide = wide_dtype(x.dtype());
  const Wanted wanted{context.needs(0), context.needs(1)};
  const Tensor& grad = context.grad();

  std::optional<Gradients> grads = formed != nullptr ? formed->take() : std::nullopt;
  Tensor factor;
  if (grad.dim() == 1) {
    grads = run_head(x, weight, targets, grad.to(wide), wanted).grads;
    factor = filled({}, wide, x.device(), 1);
  } else {
    if (!grads) grads = run_head_for_total(x, weight, targets, wanted).grads;
    const Tensor share = grad.to(f64) / headroom(x.dtype());
    factor = (count.defined() ? scaled_gradient(share, ScaleGradient::By::divisor, count) : share).to(wide);
  }

  Tensors results(2);
  for (size_t input = 0; input < results.size(); ++input) {
    if (!wanted[input]) continue;
    Tensor sum = std::move((*grads)[input]);
    sum = narrow(sum, 0, 0, context.shape(input)[0]);
    const DType dtype = accumulation_dtype(context, input);
    results[input] = dtype == wide ? reuse_or_allocate(sum) : allocate(sum.shape(), dtype, sum.device());
    map_into(results[input], ScaleAndRound{dtype}, sum, factor);
  }
  return results;
}

void check_arguments(const Tensor& x, const Tensor& weight, const Tensor& targets) {
  check.floating("x", x);
  check.alike("x", x, "the weight", weight);
  check.that(x.dim() == 2 && weight.dim() == 2 && x.size(1) == weight.size(1),
             "x must be [n, width] and the weight [classes, width], but they are ", about(x), " and ",
             about(weight));
  check.that(targets.defined() && targets.shape() == Shape{x.size(0)}, "targets must be [n] for x ", about(x),
             ", but are ", about(targets));
}

}  // namespace

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const LossOptions& options) {
  const Span span(check.op());
  check_arguments(x, weight, targets);
  notify_scalars(options.reduction);

  // Activation checkpointing would drop the gradients of its first call.
  const bool forms_gradients = options.reduction != Reduction::none && !is_inside_segment();
  const Wanted wanted{forms_gradients && is_tracked(x), forms_gradients && is_tracked(weight)};
  Head head = run_head_for_total(x, weight, targets, wanted);
  const auto [loss, count, totals] = reduce_terms(head.terms, x.dtype(), options);
  const auto formed = forms_gradients ? std::make_shared<FormedGradients>(std::move(head.grads)) : nullptr;
  const auto backward = [formed](const BackwardContext& context) {
    return head_backward(context, formed.get());
  };
  return record(check.op(), {.inputs = {x, weight},
                             .outputs = {loss},
                             .saved = {x, weight, targets, count},
                             .backward = backward})[0];
}

int64_t passes::padded_classes(int64_t classes, DType dtype, bool is_on_gpu) {
  return HeadPlan::of(0, classes, dtype, is_on_gpu, kernel_override).padded_classes;
}

Tensors passes::linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                                     const LossOptions& options, const Needs& needs) {
  const Span span(check.op());
  const NoGrad no_grad;
  check_arguments(x, weight, targets);
  check.that(needs.size() == 2, "needs must have 2 entries, but has ", needs.size());
  const bool is_total = options.reduction != Reduction::none;
  const Head head = run_head_for_total(x, weight, targets, {is_total && needs[0], is_total && needs[1]});
  const auto [loss, count, totals] = reduce_terms(head.terms, x.dtype(), options);
  return {loss, count.defined() ? totals : Tensor{}, head.grads[0], head.grads[1]};
}

Tensors passes::linear_cross_entropy_backward(const Tensor& dloss, const Tensors& kept, const Tensor& x,
                                              const Tensor& weight, const Tensor& targets,
                                              const LossOptions& options, const Needs& needs) {
  check_arguments(x, weight, targets);
  check.that(kept.size() == 3 && needs.size() == 2, "kept and needs must have 3 and 2 entries, but have ",
             kept.size(), " and ", needs.size());
  const Device device = x.device();
  const bool is_total = options.reduction != Reduction::none;
  check.like("dloss", dloss, is_total ? Shape{} : targets.shape(), loss_dtype(x.dtype(), options), device);
  if (options.reduction == Reduction::mean) check.like("the totals", kept[0], {2}, f64, device);
  const Tensor count = options.reduction == Reduction::mean ? kept[0].select(0, 1) : Tensor{};
  const Shape padded{padded_classes(weight.size(0), x.dtype(), device.is_cuda()), x.size(1)};
  if (is_total && needs[0]) check.like("the unscaled dx", kept[1], x.shape(), wide_dtype(x.dtype()), device);
  if (is_total && needs[1]) {
    check.like("the unscaled dweight", kept[2], padded, wide_dtype(x.dtype()), device);
  }

  FormedGradients formed({kept[1], kept[2]});
  const auto backward = [&](const BackwardContext& context) { return head_backward(context, &formed); };
  return apply_rule(check, {{x, weight}, {}, {x, weight, targets, count}, backward}, {dloss}, needs);
}

}  // namespace backreel
