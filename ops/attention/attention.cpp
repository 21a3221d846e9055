#include <backreel/attention.h>
#include <backreel/autograd.h>
#include <backreel/passes.h>

#include <algorithm>

#include "autograd/accumulated_grad.h"
#include "autograd/apply_rule.h"
#include "autograd/grad_mode.h"
#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/attention/attention_params.h"
#include "ops/attention/operands.h"
#include "ops/common/aligned_rows.h"
#include "ops/common/rows.h"
#include "ops/common/sequences_argument.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("attention");

void check_arguments(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  check_operands(check, q, k, v);
  check.that(options.window >= 0, "window must not be negative, but is ", options.window);
  check.that(options.window == 0 || options.causal, "a window needs causal");
  check_cu_seqlens(check, "q", q, options.cu_seqlens);
  if (options.cu_seqlens.defined()) {
    check.that(!options.kv_lengths.defined(), "cu_seqlens and kv_lengths cannot be given together");
    check.that(k.size(1) == q.size(1), "with cu_seqlens S must equal T, but q is ", about(q), " and k is ",
               about(k));
  }
  check.that(!options.kv_lengths.defined() || options.kv_lengths.shape() == Shape{q.size(0)},
             "kv_lengths must be [B] for q ", about(q), ", but is ", about(options.kv_lengths));
}

// The kernels' params, with the tensors that keep them valid. Lengths on the CPU are checked here.
class Arguments {
 public:
  Arguments(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
            const Tensor& out, const Tensor& statistics)
      : q_(with_aligned_rows(q)),
        k_(with_aligned_rows(k)),
        v_(with_aligned_rows(v)),
        sequences_(check, q, options.cu_seqlens),
        kv_lengths_(check, "kv_lengths", options.kv_lengths, q.device()),
        params_{.dtype = q.dtype(),
                .q = Heads::of(q_),
                .k = Heads::of(k_),
                .v = Heads::of(v_),
                .out = Heads::of(out),
                .statistics = data_or_null(statistics),
                .batch = q.size(0),
                .queries = q.size(1),
                .keys = k.size(1),
                .heads = q.size(2),
                .groups = k.size(2),
                .width = q.size(3),
                .value_width = v.size(3),
                .scale = options.scale.value_or(1),
                .causal = options.causal,
                .window = std::min(options.window, k.size(1)),
                .sequences = sequences_.sequences(),
                .kv_lengths = kv_lengths_.host_view(),
                .bad_length = kv_lengths_.sink("kv_lengths must be from 0 to {}, but kv_lengths[{}] is {}")} {
    if (options.kv_lengths.defined() && kv_lengths_.is_on_host()) {
      for (int64_t i = 0; i < params_.batch; ++i) params_.check(i);
    }
    params_.kv_lengths = kv_lengths_.view();
  }

  const AttentionParams& params() const { return params_; }

 private:
  Tensor q_, k_, v_;
  SequencesArgument sequences_;
  IndexArgument kv_lengths_;
  AttentionParams params_;
};

Tensors attention_backward(const BackwardContext& context, AttentionOptions options) {
  const Tensor& q = context.saved(0);
  const Tensor& k = context.saved(1);
  const Tensor& v = context.saved(2);
  const Tensor& out = context.saved(3);
  Tensors grads{allocate_grad(context, 0, q), allocate_grad(context, 1, k), allocate_grad(context, 2, v)};
  if (out.numel() == 0 || k.numel() == 0) {
    for (const Tensor& grad : grads) fill(grad, 0);
    return grads;
  }
  options.cu_seqlens = context.saved(5);
  options.kv_lengths = context.saved(6);
  const Arguments arguments(q, k, v, options, out, context.saved(4));
  const Tensor dy = with_aligned_rows(context.grad());
  launch(q.device(), AttentionBackwardParams{.forward = arguments.params(),
                                             .dy = Heads::of(dy),
                                             .dq = Heads::of(grads[0]),
                                             .dk = Heads::of(grads[1]),
                                             .dv = Heads::of(grads[2])});
  return grads;
}

Shape statistics_shape(const Tensor& q) { return {q.size(0), q.size(2), q.size(1), 2}; }

// The arguments that the kernels take: the scale is positive, and D is above 0.
struct Normalized {
  Tensor q, k;
  AttentionOptions options;

  static Normalized of(const Tensor& q, const Tensor& k, const Tensor& v, AttentionOptions options) {
    check_arguments(q, k, v, options);
    notify_scalars(options.causal, options.window);
    const ScoreOperands operands = with_positive_scale(check, q, k, options.scale);
    options.scale = operands.scale;
    return {operands.q, operands.k, std::move(options)};
  }

  // The result and its statistics.
  Tensors forward(const Tensor& v, bool keeps) const {
    const Shape shape = with_size(q.shape(), 3, v.size(3));
    check.size(shape);
    const Tensor out = allocate_like(q, shape);
    const bool is_empty = out.numel() == 0 || k.numel() == 0;
    const Tensor statistics =
        keeps && !is_empty ? allocate(statistics_shape(q), wide_dtype(q.dtype()), q.device()) : Tensor{};
    const Arguments arguments(q, k, v, options, out, statistics);
    is_empty ? fill(out, 0) : launch(q.device(), arguments.params());
    return {out, statistics};
  }

  Recording recording(const Tensor& v, const Tensor& out, const Tensor& statistics) const {
    const auto backward = [causal = options.causal, scale = options.scale,
                           window = options.window](const BackwardContext& context) {
      return attention_backward(context, {.causal = causal, .scale = scale, .window = window});
    };
    return {.inputs = {q, k, v},
            .outputs = {out},
            .saved = {q, k, v, out, statistics, options.cu_seqlens, options.kv_lengths},
            .backward = backward};
  }
};

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  const Span span(check.op());
  const Normalized call = Normalized::of(q, k, v, options);
  const Tensors out = call.forward(v, is_tracked(q) || is_tracked(k) || is_tracked(v));
  return record(check.op(), call.recording(v, out[0], out[1]))[0];
}

Tensors passes::attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
                          bool keeps) {
  const Span span(check.op());
  const NoGrad no_grad;
  return Normalized::of(q, k, v, options).forward(v, keeps);
}

Tensors passes::attention_backward(const Tensor& dy, const Tensor& y, const Tensor& statistics,
                                   const Tensor& q, const Tensor& k, const Tensor& v,
                                   const AttentionOptions& options, const Needs& needs) {
  const NoGrad no_grad;
  const Normalized call = Normalized::of(q, k, v, options);
  check_results(check, q, v, dy, y);
  if (y.numel() > 0 && call.k.numel() > 0) {
    check.like("statistics", statistics, statistics_shape(q), wide_dtype(q.dtype()), q.device());
  }
  const Tensors grads = apply_rule(check, call.recording(v, aligned(y), aligned(statistics)), {dy}, needs);
  return with_given_scale(grads, q, k, options.scale);
}

}  // namespace backreel
