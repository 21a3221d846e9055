#include <backreel/autograd.h>
#include <backreel/passes.h>
#include <backreel/token_shift.h>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/sequences_argument.h"
#include "ops/token_shift/cache.h"
#include "ops/token_shift/token_shift_params.h"

namespace backreel {
namespace {

using namespace detail;

// The arguments are those of TokenShiftParams. The outputs are dense, or undefined if not wanted.
struct Shift {
  bool reversed;
  Tensor in, carry_in, out, carry_out;
};

void run(const Checks& check, const Shift& shift, const Tensor& cu_seqlens) {
  const Tensor in = dense(shift.in);
  const Tensor carry_in = dense(shift.carry_in);
  const SequencesArgument argument(check, in, cu_seqlens);
  launch(in.device(), TokenShiftParams{.dtype = in.dtype(),
                                       .reversed = shift.reversed,
                                       .sequences = argument.sequences(),
                                       .width = in.size(2),
                                       .in = in.raw_data(),
                                       .carry_in = data_or_null(carry_in),
                                       .out = data_or_null(shift.out),
                                       .carry_out = data_or_null(shift.carry_out)});
}

enum class Outputs : std::uint8_t { y, cache, both };

Shifted shift_tokens(const Checks& check, const Tensor& x, const ShiftOptions& options, Outputs wanted) {
  const Span span(check.op());
  const auto& [cu_seqlens, cache] = options;
  check_sequences(check, x, cu_seqlens);
  const Shape flat{sequence_count(x, cu_seqlens), x.size(2)};
  if (cache.defined()) {
    check.alike("x", x, "cache", cache);
    const Shape one_token{flat[0], 1, flat[1]};
    check.that(cache.shape() == flat || cache.shape() == one_token, "cache must be ", flat, " or ", one_token,
               ", a row for each sequence, but is ", about(cache));
  }
  const Tensor y = wanted != Outputs::cache ? allocate_like(x, x.shape()) : Tensor{};
  const Tensor new_cache = wanted != Outputs::y ? allocate_like(x, flat) : Tensor{};
  run(check, {.reversed = false, .in = x, .carry_in = cache, .out = y, .carry_out = new_cache}, cu_seqlens);

  const auto backward = [check, wanted, shape = x.shape()](const BackwardContext& context) -> Tensors {
    const Tensor d_new_cache =
        wanted != Outputs::y ? context.grad(wanted == Outputs::both ? 1 : 0) : Tensor{};
    const Tensor dy = wanted != Outputs::cache && context.grad(0).defined()
                          ? context.grad(0)
                          : filled(shape, d_new_cache.dtype(), d_new_cache.device(), 0);
    const Tensor dx = context.needs(0) ? allocate_like(dy, shape) : Tensor{};
    const Tensor d_cache = context.needs(1) ? allocate_like(dy, context.shape(1)) : Tensor{};
    run(check, {.reversed = true, .in = dy, .carry_in = d_new_cache, .out = dx, .carry_out = d_cache},
        context.saved(0));
    return {dx, d_cache};
  };
  Tensors outputs = wanted == Outputs::both ? Tensors{y, new_cache} : Tensors{y.defined() ? y : new_cache};
  outputs = record(check.op(),
                   {.inputs = {x, cache}, .outputs = outputs, .saved = {cu_seqlens}, .backward = backward});
  return {.y = y.defined() ? outputs.front() : y, .cache = new_cache.defined() ? outputs.back() : new_cache};
}

}  // namespace

Tensor detail::next_cache(const Checks& check, const Tensor& x, const ShiftOptions& options) {
  return shift_tokens(check, x, options, Outputs::cache).cache;
}

Tensor token_shift(const Tensor& x, const Tensor& cu_seqlens) {
  return shift_tokens(Checks("token_shift"), x, {.cu_seqlens = cu_seqlens}, Outputs::y).y;
}

Shifted token_shift_cached(const Tensor& x, const ShiftOptions& options) {
  return shift_tokens(Checks("token_shift"), x, options, Outputs::both);
}

Tensors passes::token_shift_backward(const Tensor& dy, const Tensor& dcache_out, const Tensor& cu_seqlens,
                                     const Needs& needs) {
  constexpr Checks check("token_shift");
  const Span span(check.op(), Span::Kind::backward);
  check_sequences(check, dy, cu_seqlens);
  check.that(needs.size() == 2, "needs must have 2 entries, but has ", needs.size());
  const Shape flat{sequence_count(dy, cu_seqlens), dy.size(2)};
  if (dcache_out.defined()) check.like("dcache_out", dcache_out, flat, dy.dtype(), dy.device());
  Tensors grads{needs[0] ? allocate_like(dy, dy.shape()) : Tensor{},
                needs[1] ? allocate_like(dy, flat) : Tensor{}};
  run(check, {.reversed = true, .in = dy, .carry_in = dcache_out, .out = grads[0], .carry_out = grads[1]},
      cu_seqlens);
  return grads;
}

}  // namespace backreel
