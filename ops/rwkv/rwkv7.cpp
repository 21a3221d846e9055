#include <backreel/autograd.h>
#include <backreel/passes.h>
#include <backreel/rwkv.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "autograd/apply_rule.h"
#include "autograd/grad_mode.h"
#include "core/profiler/span.h"
#include "core/tensor/layout.h"
#include "ops/common/rows.h"
#include "ops/common/sequences_argument.h"
#include "ops/rwkv/rwkv7_params.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("rwkv7");

// The record's inputs end at kState, and its saved tensors go on.
enum Index : std::uint8_t { kR, kW, kK, kV, kA, kB, kState, kChunkStates, kCuSeqlens };

Shape states_shape(int64_t count, const Tensor& r, const Tensor& v) {
  return {count, r.size(2), r.size(3), v.size(3)};
}

void check_arguments(const Tensors& in, const Rwkv7Options& options) {
  const Tensor& r = in[kR];
  check.floating("r", r);
  check.rank("r", r, 4, "[B, T, H, K]");
  check.parameter("r", r, "w", in[kW]);
  for (const auto& [role, i] : {std::pair{"w", kW}, {"k", kK}, {"a", kA}, {"b", kB}}) {
    if (i != kW) check.alike("r", r, role, in[i]);
    check.that(in[i].shape() == r.shape(), "r and ", role, " must both be [B, T, H, K], but they are ",
               about(r), " and ", about(in[i]));
  }
  check.alike("r", r, "v", in[kV]);
  check.rank("v", in[kV], 4, "[B, T, H, V]");
  check.that(without_axis(in[kV].shape(), 3) == without_axis(r.shape(), 3),
             "r must be [B, T, H, K] and v [B, T, H, V], but they are ", about(r), " and ", about(in[kV]));
  check_cu_seqlens(check, "r", r, options.cu_seqlens);
  check.that(std::abs(options.scale) <= std::numeric_limits<float>::max(),
             "scale must be finite in f32, but is ", options.scale);

  const Shape shape = states_shape(sequence_count(r, options.cu_seqlens), r, in[kV]);
  check.size(shape);
  const Tensor& state = options.state;
  if (!state.defined()) return;
  check.same_device("r", r, "state", state);
  check.that(state.shape() == shape && state.dtype() == wide_dtype(r.dtype()), "state must be ",
             wide_dtype(r.dtype()), shape, ", which is [sequences, H, K, V], but is ", about(state));
}

Rwkv7Tensors pointers_of(const Tensors& x) {
  return {x[kR].raw_data(), x[kW].raw_data(), x[kK].raw_data(),
          x[kV].raw_data(), x[kA].raw_data(), x[kB].raw_data()};
}

// The kernels' params, with the tensors that keep them valid.
class Arguments {
 public:
  Arguments(Tensors saved, double scale)
      : tensors_(std::move(saved)), sequences_(check, tensors_[kR], tensors_[kCuSeqlens]), scale_(scale) {
    for (size_t i = kR; i <= kState; ++i) tensors_[i] = aligned(tensors_[i]);
  }

  Rwkv7Params params(const Tensor& y = {}, const Tensor& final_states = {}) const {
    const Tensor& r = tensors_[kR];
    return {.dtype = r.dtype(),
            .w_dtype = tensors_[kW].dtype(),
            .in = pointers_of(tensors_),
            .initial_states = data_or_null(tensors_[kState]),
            .chunk_states = data_or_null(tensors_[kChunkStates]),
            .y = data_or_null(y),
            .final_states = data_or_null(final_states),
            .sequences = sequences_.sequences(),
            .heads = r.size(2),
            .width = r.size(3),
            .value_width = tensors_[kV].size(3),
            .scale = scale_};
  }

 private:
  Tensors tensors_;
  SequencesArgument sequences_;
  double scale_;
};

Tensors rwkv7_backward(const BackwardContext& context, double scale) {
  Tensors saved;
  for (size_t i = kR; i <= kCuSeqlens; ++i) saved.push_back(context.saved(i));
  const Tensor& r = saved[kR];
  const Tensor& v = saved[kV];
  Tensors grads;
  for (size_t i = kR; i <= kB; ++i) grads.push_back(allocate_like(saved[i], saved[i].shape()));
  grads.push_back(
      allocate(states_shape(sequence_count(r, saved[kCuSeqlens]), r, v), wide_dtype(r.dtype()), r.device()));

  if (grads[kState].numel() == 0) {
    for (const Tensor& grad : grads) fill(grad, 0);
  } else {
    const Tensor dy =
        context.grad(0).defined() ? aligned(context.grad(0)) : filled(v.shape(), v.dtype(), v.device(), 0);
    const Tensor d_final_states = aligned(context.grad(1));
    const Arguments arguments(saved, scale);
    launch(r.device(), Rwkv7BackwardParams{.forward = arguments.params(),
                                           .dy = dy.raw_data(),
                                           .d_final_states = data_or_null(d_final_states),
                                           .grads = pointers_of(grads),
                                           .d_initial_states = grads[kState].raw_data()});
  }
  for (size_t i = kR; i <= kState; ++i) {
    if (!context.needs(i)) grads[i] = {};
  }
  return grads;
}

static_assert(passes::kRwkv7Chunk == kRwkvChunk);

bool has_chunk_states(const Tensor& r) { return r.size(1) > kRwkvChunk; }

Shape chunk_states_shape(const Tensor& r, const Tensor& v) {
  return states_shape(((r.size(0) * r.size(1)) - 1) / kRwkvChunk, r, v);
}

Tensors saved_tensors(Tensors inputs, const Tensor& chunk_states, const Tensor& cu_seqlens) {
  inputs.insert(inputs.end(), {chunk_states, cu_seqlens});
  return inputs;
}

// y, the final states and the chunks' states.
Tensors forward(const Tensors& inputs, const Rwkv7Options& options, bool keeps) {
  check_arguments(inputs, options);
  notify_scalars(options.scale);
  const Tensor& r = inputs[kR];
  const Tensor& v = inputs[kV];
  const auto states = [&](const Shape& shape) { return allocate(shape, wide_dtype(r.dtype()), r.device()); };
  const Tensor y = allocate_like(v, v.shape());
  const Tensor final_states = states(states_shape(sequence_count(r, options.cu_seqlens), r, v));
  const Tensor chunk_states = keeps && has_chunk_states(r) ? states(chunk_states_shape(r, v)) : Tensor{};
  const Arguments arguments(saved_tensors(inputs, chunk_states, options.cu_seqlens), options.scale);
  final_states.numel() == 0 ? fill(y, 0) : launch(r.device(), arguments.params(y, final_states));
  return {y, final_states, chunk_states};
}

Recording recording(const Tensors& inputs, Tensors outputs, const Tensor& chunk_states,
                    const Rwkv7Options& options) {
  const auto backward = [scale = options.scale](const BackwardContext& context) {
    return rwkv7_backward(context, scale);
  };
  return {inputs, std::move(outputs), saved_tensors(inputs, chunk_states, options.cu_seqlens), backward};
}

}  // namespace

Rwkv7 rwkv7(const Tensor& r, const Tensor& w, const Tensor& k, const Tensor& v, const Tensor& a,
            const Tensor& b, const Rwkv7Options& options) {
  const Span span(check.op());
  const Tensors inputs{r, w, k, v, a, b, options.state};
  const Tensors out = forward(inputs, options, std::ranges::any_of(inputs, is_tracked));
  const Tensors outputs = record(check.op(), recording(inputs, {out[0], out[1]}, out[2], options));
  return {.y = outputs[0], .state = outputs[1]};
}

Tensors passes::rwkv7(const Tensor& r, const Tensor& w, const Tensor& k, const Tensor& v, const Tensor& a,
                      const Tensor& b, const Rwkv7Options& options, bool keeps) {
  const Span span(check.op());
  Tensors out = forward({r, w, k, v, a, b, options.state}, options, keeps);
  const Tensor& kept = out[2];
  if (kept.defined() && kept.numel() > 0 && sequence_count(r, options.cu_seqlens) > 1) {
    const SequencesArgument argument(check, r, options.cu_seqlens);
    const int64_t parts = kept.size(0) * kept.size(1);
    const ZeroUnusedChunkStates zero{{argument.sequences(), kept.size(1)},
                                     static_cast<uint32_t*>(kept.raw_data()),
                                     static_cast<int64_t>(byte_count(kept)) / 4 / parts};
    launch(r.device(), zero.over(parts));
  }
  return out;
}

Tensors passes::rwkv7_backward(const Tensor& dy, const Tensor& dstate_out, const Tensor& chunk_states,
                               const Tensor& r, const Tensor& w, const Tensor& k, const Tensor& v,
                               const Tensor& a, const Tensor& b, const Rwkv7Options& options,
                               const Needs& needs) {
  const Tensors inputs{r, w, k, v, a, b, options.state};
  check_arguments(inputs, options);
  const DType wide = wide_dtype(r.dtype());
  if (dy.defined() || !dstate_out.defined()) check.like("dy", dy, v.shape(), v.dtype(), v.device());
  if (dstate_out.defined()) {
    check.like("dstate_out", dstate_out, states_shape(sequence_count(r, options.cu_seqlens), r, v), wide,
               r.device());
  }
  const Tensor kept = has_chunk_states(r) ? aligned(chunk_states) : Tensor{};
  if (has_chunk_states(r)) check.like("chunk_states", kept, chunk_states_shape(r, v), wide, r.device());
  return apply_rule(check, recording(inputs, {}, kept, options), {dy, dstate_out}, needs);
}

}  // namespace backreel
