#include <backreel/attention.h>
#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/reductions.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "autograd/accumulated_grad.h"
#include "autograd/grad_mode.h"
#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/attention/attention_params.h"
#include "ops/common/sequences_argument.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("attention");

void check_arguments(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  check.floating("q", q);
  check.alike("q", q, "k", k);
  check.alike("q", q, "v", v);
  check.rank("q", q, 4, "[B, T, H, D]");
  check.rank("k", k, 4, "[B, S, G, D]");
  check.rank("v", v, 4, "[B, S, G, Dv]");
  check.that(k.size(0) == q.size(0) && k.size(3) == q.size(3),
             "q must be [B, T, H, D] and k [B, S, G, D], but they are ", about(q), " and ", about(k));
  check.that(without_axis(v.shape(), 3) == without_axis(k.shape(), 3),
             "k must be [B, S, G, D] and v [B, S, G, Dv], but they are ", about(k), " and ", about(v));
  check.that(k.size(2) > 0 ? q.size(2) % k.size(2) == 0 : q.size(2) == 0,
             "G must divide H, but q [B, T, H, D] is ", about(q), " and k [B, S, G, D] is ", about(k));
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

// Copies a tensor unless its rows can be loaded as 16-byte vectors, so that the kernel and the order of its
// sums depend on the shape alone. Rows of any other size need only be contiguous.
Tensor with_aligned_rows(const Tensor& x) {
  constexpr int64_t kBytes = 16;
  const auto size = static_cast<int64_t>(element_size(x.dtype()));
  auto offsets = static_cast<int64_t>(reinterpret_cast<uintptr_t>(x.raw_data()) % kBytes);
  for (int axis = 0; axis < 3; ++axis) offsets |= x.size(axis) > 1 ? x.strides()[axis] * size : 0;
  const bool is_contiguous = x.size(3) <= 1 || x.strides()[3] == 1;
  return is_contiguous && (offsets % kBytes == 0 || x.size(3) * size % kBytes != 0) ? x : copy_of(x);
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

// For a positive scale, and a D above 0.
Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  const Shape shape = with_size(q.shape(), 3, v.size(3));
  check.size(shape);
  const Tensor out = allocate_like(q, shape);
  const bool is_empty = out.numel() == 0 || k.numel() == 0;
  const Tensor statistics =
      !is_empty && (is_tracked(q) || is_tracked(k) || is_tracked(v))
          ? allocate({q.size(0), q.size(2), q.size(1), 2}, wide_dtype(q.dtype()), q.device())
          : Tensor{};
  const Arguments arguments(q, k, v, options, out, statistics);
  is_empty ? fill(out, 0) : launch(q.device(), arguments.params());

  const auto backward = [causal = options.causal, scale = options.scale,
                         window = options.window](const BackwardContext& context) {
    return attention_backward(context, {.causal = causal, .scale = scale, .window = window});
  };
  return record(check.op(), {.inputs = {q, k, v},
                             .outputs = {out},
                             .saved = {q, k, v, out, statistics, options.cu_seqlens, options.kv_lengths},
                             .backward = backward})[0];
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  const Span span(check.op());
  check_arguments(q, k, v, options);
  const double scale = options.scale.value_or(1 / std::sqrt(std::max<int64_t>(q.size(3), 1)));
  constexpr double kMinScale = std::numeric_limits<float>::min();
  check.that(scale == 0 || (std::abs(scale) >= kMinScale && std::abs(scale) <= 1 / kMinScale),
             "scale must be 0, or from 2^-126 to 2^126 in magnitude, but is ", scale);
  notify_scalars(options.causal, scale, options.window);

  // Kernels take the max of the unscaled scores, so the scale's sign goes into q.
  AttentionOptions positive = options;
  positive.scale = scale == 0 ? 1 : std::abs(scale);
  if (q.size(3) == 0) {  // Every score is 0.
    const auto one_zero = [](const Tensor& x) { return sum(x, 3, true); };
    return attend(one_zero(q), one_zero(k), v, positive);
  }
  return attend(scale > 0 ? q : q * (scale / *positive.scale), k, v, positive);
}

}  // namespace backreel
