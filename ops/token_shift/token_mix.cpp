#include <backreel/autograd.h>
#include <backreel/token_shift.h>

#include <algorithm>

#include "autograd/grad_mode.h"
#include "core/profiler/span.h"
#include "ops/common/rows.h"
#include "ops/common/sequences_argument.h"
#include "ops/token_shift/cache.h"
#include "ops/token_shift/token_mix_params.h"

namespace backreel {
namespace {

using namespace detail;

// Of the record's inputs and its saved tensors. Only the latter have kCuSeqlens.
enum Index : std::uint8_t { kX, kMu, kCache, kCuSeqlens };

int count_of(const Tensor& mu) { return mu.dim() == 1 ? 1 : static_cast<int>(mu.size(0)); }

// The kernels' params, with the tensors that keep them valid. `like` has the shape and dtype of x.
class Arguments {
 public:
  Arguments(const Checks& check, const Tensor& like, Tensors saved)
      : dtype_(like.dtype()), saved_(std::move(saved)), sequences_(check, like, saved_[kCuSeqlens]) {
    for (size_t i = kX; i <= kCache; ++i) saved_[i] = aligned(saved_[i]);
  }

  TokenMixInputs inputs() const {
    const Tensor& mu = saved_[kMu];
    return {dtype_,
            mu.dtype(),
            sequences_.sequences(),
            count_of(mu),
            data_or_null(saved_[kX]),
            mu.raw_data(),
            data_or_null(saved_[kCache])};
  }

 private:
  DType dtype_;
  Tensors saved_;
  SequencesArgument sequences_;
};

Tensors mix_backward(const Checks& check, const BackwardContext& context) {
  const Tensor& mu = context.saved(kMu);
  Tensors dy;
  for (int m = 0; m < count_of(mu); ++m) dy.push_back(aligned(context.grad(m)));
  const Tensor like = *std::ranges::find_if(dy, &Tensor::defined);
  const Arguments arguments(check, like,
                            {context.saved(kX), mu, context.saved(kCache), context.saved(kCuSeqlens)});
  const Tensor dx = context.needs(kX) ? allocate_like(like, like.shape()) : Tensor{};
  const Tensor d_cache =
      context.needs(kCache) ? filled(context.shape(kCache), like.dtype(), like.device(), 0) : Tensor{};
  const Tensor d_mu =
      context.needs(kMu) ? allocate(mu.shape(), context.grad_dtype(kMu), like.device()) : Tensor{};
  if (like.numel() == 0) {
    if (d_mu.defined()) fill(d_mu, 0);
  } else if (mu.dim() == 1) {
    for_each_row(
        like, TokenMixGradient{arguments.inputs(), like.raw_data(), data_or_null(dx), column_sums_in(d_mu)});
  } else {
    TokenMixesGradientParams params{arguments.inputs(), like.size(2),          {},
                                    data_or_null(dx),   data_or_null(d_cache), column_sums_in(d_mu)};
    std::ranges::transform(dy, params.grad_outputs.begin(), data_or_null);
    launch(like.device(), params);
  }
  return {dx, d_mu, d_cache};
}

template <int MaxMixes>
Tensors mix(const Checks& check, const Tensor& x, const Tensor& mu, const ShiftOptions& options) {
  const Arguments arguments(check, x, {x, mu, options.cache, options.cu_seqlens});
  TokenMix<MaxMixes> functor{arguments.inputs(), {}};
  Tensors outputs;
  for (int m = 0; m < functor.mixes; ++m) {
    functor.out[m] = outputs.emplace_back(allocate_like(x, x.shape())).raw_data();
  }
  for_each_row(x, functor);
  const auto backward = [check](const BackwardContext& context) { return mix_backward(check, context); };
  return record(check.op(), {.inputs = {x, mu, options.cache},
                             .outputs = outputs,
                             .saved = {keep_for(mu, x), mu, keep_for(mu, options.cache), options.cu_seqlens},
                             .backward = backward});
}

}  // namespace

Tensor token_mix(const Tensor& x, const Tensor& mu, const Tensor& cu_seqlens) {
  constexpr Checks check("token_mix");
  const Span span(check.op());
  check_sequences(check, x, cu_seqlens);
  check.parameter("x", x, "mu", mu);
  check.that(mu.shape() == Shape{x.size(2)}, "mu must be [", x.size(2), "] for x ", about(x), ", but is ",
             about(mu));
  return mix<1>(check, x, mu, {.cu_seqlens = cu_seqlens})[0];
}

Mixes token_mixes(const Tensor& x, const Tensor& mu, const ShiftOptions& options) {
  constexpr Checks check("token_mixes");
  const Span span(check.op());
  Mixes mixes{.y = {}, .cache = next_cache(check, x, options)};
  check.parameter("x", x, "mu", mu);
  check.that(mu.dim() == 2 && mu.size(1) == x.size(2), "mu must be [M, ", x.size(2), "] for x ", about(x),
             ", but is ", about(mu));
  for (int64_t first = 0; first < mu.size(0); first += kMaxMixes) {
    const Tensor some = mu.size(0) > kMaxMixes ? mu.slice(0, first, first + kMaxMixes) : mu;
    const Tensors y = mix<kMaxMixes>(check, x, some, options);
    mixes.y.insert(mixes.y.end(), y.begin(), y.end());
  }
  return mixes;
}

}  // namespace backreel
