#include <backreel/autograd.h>
#include <backreel/token_shift.h>

#include <numeric>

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

// The kernels' params, with the tensors that keep them valid. `like` has the shape and dtype of x.
template <int Count>
class Arguments {
 public:
  Arguments(const Checks& check, const Tensor& like, const Tensor& x, const Tensor& mu,
            const ShiftOptions& options)
      : like_(like),
        x_(aligned(x)),
        mu_(aligned(mu)),
        cache_(aligned(options.cache)),
        sequences_(check, like, options.cu_seqlens) {}

  int mixes() const { return Count == 1 ? 1 : static_cast<int>(mu_.size(0)); }

  // On a GPU, a piece is whole packs and takes a warp at most.
  int64_t pieces() const {
    const int64_t width = like_.size(2);
    const bool is_cut = Count > 1 && like_.device().is_cuda() && width > 0 && width % 8 == 0;
    return is_cut ? width / std::gcd(width, 128) : 1;
  }
  int64_t piece_width() const { return like_.size(2) / pieces(); }

  TokenMixInputs<Count> inputs() const {
    TokenMixInputs<Count> inputs{{},      like_.dtype(),    mu_.dtype(),    sequences_.sequences(),
                                 mixes(), data_or_null(x_), mu_.raw_data(), data_or_null(cache_)};
    if constexpr (Count > 1) inputs.weight_rows = pieces();
    return inputs;
  }

  void run(const auto& functor) const {
    for_each_row(like_.device(), like_.size(0) * like_.size(1) * pieces(), piece_width(), functor);
  }

 private:
  Tensor like_, x_, mu_, cache_;
  SequencesArgument sequences_;
};

template <int Count>
Tensors mix_backward(const Checks& check, const BackwardContext& context) {
  const Tensor& mu = context.saved(kMu);
  std::array<Tensor, Count> dy;
  std::array<const void*, Count> grad_outputs{};
  Tensor like;
  for (int m = 0; m < (Count == 1 ? 1 : mu.size(0)); ++m) {
    dy[m] = aligned(context.grad(m));
    grad_outputs[m] = data_or_null(dy[m]);
    if (dy[m].defined()) like = dy[m];
  }
  const Arguments<Count> arguments(check, like, context.saved(kX), mu,
                                   {context.saved(kCuSeqlens), context.saved(kCache)});
  const Tensor dx = context.needs(kX) ? allocate_like(like, like.shape()) : Tensor{};
  const Tensor d_cache =
      context.needs(kCache) ? filled(context.shape(kCache), like.dtype(), like.device(), 0) : Tensor{};
  Tensor sums;
  if constexpr (Count == 1) {
    sums = gradient_by_column(context, kMu, like);
  } else if (context.needs(kMu)) {
    sums = allocate_sum_sets<TokenMixGradient<Count>>(like, arguments.pieces(), arguments.piece_width());
  }
  arguments.run(TokenMixGradient<Count>{arguments.inputs(), grad_outputs, data_or_null(dx),
                                        data_or_null(d_cache), column_sums_in(sums)});
  if (Count > 1 && sums.defined()) {
    sums =
        copy_of(sums.slice(1, 0, arguments.mixes()).transpose(0, 1), context.grad_dtype(kMu), like.device());
  }
  return {dx, sums.defined() && sums.shape() != mu.shape() ? sums.reshape(mu.shape()) : sums, d_cache};
}

template <int Count>
Tensors mix(const Checks& check, const Tensor& x, const Tensor& mu, const ShiftOptions& options) {
  const Arguments<Count> arguments(check, x, x, mu, options);
  TokenMix<Count> functor{arguments.inputs(), {}};
  Tensors outputs;
  for (int m = 0; m < arguments.mixes(); ++m) {
    functor.out[m] = outputs.emplace_back(allocate_like(x, x.shape())).raw_data();
  }
  arguments.run(functor);
  const auto backward = [check](const BackwardContext& context) {
    return mix_backward<Count>(check, context);
  };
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
    const Tensors y =
        some.size(0) == 1 ? mix<1>(check, x, some, options) : mix<kMaxMixes>(check, x, some, options);
    mixes.y.insert(mixes.y.end(), y.begin(), y.end());
  }
  return mixes;
}

}  // namespace backreel
