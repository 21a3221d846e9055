#include <backreel/elementwise.h>
#include <backreel/reductions.h>
#include <backreel/reference.h>
#include <backreel/rwkv.h>

#include <set>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"
#include "bench/harness/format.h"
#include "bench/ops/layer.h"

namespace bench {
namespace {

// The inputs are r, w, k, v, a and b, and for `cached` then the state.
constexpr std::size_t kState = 6;

// Keys, rates and weak decays are as RWKV-7 makes them.
br::Tensors draw_inputs(const br::Shape& shape, br::DType dtype, br::Device device, bool has_strong_decays) {
  const auto normal = [&] { return br::randn(shape, {.dtype = dtype, .device = device}); };
  const br::Tensor w = has_strong_decays ? (br::rand(shape, {.device = device}) * -50).to(dtype)
                                         : br::sigmoid(normal()) * -0.6065;
  const br::Tensor kappa = br::normalize(normal(), 3);
  return {normal() * 0.5, w, normal() * 0.5, normal() * 0.5, -kappa, kappa * br::sigmoid(normal())};
}

br::Rwkv7 run(const br::Tensor& cu_seqlens, const br::Tensors& in) {
  return br::rwkv7(in[0], in[1], in[2], in[3], in[4], in[5],
                   {.cu_seqlens = cu_seqlens, .state = in.size() > kState ? in[kState] : br::Tensor{}});
}

// `answer` is the layer's, and then the final state.
void check_head(const Layer& layer, const Sizes& starts, const br::Tensors& answer, std::int64_t sequence,
                std::int64_t head) {
  const auto tokens_of = [&](const br::Tensor& x) {
    return x.reshape({1, -1, x.size(2), x.size(3)})
        .slice(1, starts[sequence], starts[sequence + 1])
        .slice(2, head, head + 1);
  };
  const auto state_of = [&](const br::Tensor& x) {
    return x.slice(0, sequence, sequence + 1).slice(1, head, head + 1);
  };
  const auto require = [&](const std::string& name, const br::Tensor& actual, const br::Tensor& expected) {
    if (actual.numel() == 0) return;
    // A chunked kernel rounds its intermediates to the data's dtype, even those of an f32 state.
    const br::DType dtype = answer[0].size(1) > 1 ? answer[0].dtype() : actual.dtype();
    require_near(text(name, " of sequence ", sequence, ", head ", head), actual.to(dtype), expected, 2);
  };
  br::Tensors in(kState);
  std::ranges::transform(std::span(layer.inputs).first(kState), in.begin(), tokens_of);
  br::Rwkv7Options options;
  if (layer.inputs.size() > kState) options.state = state_of(layer.inputs[kState]);

  const br::Rwkv7 expected = br::reference::rwkv7(in[0], in[1], in[2], in[3], in[4], in[5], options);
  require("y", tokens_of(answer[0]), expected.y);
  require("the state", state_of(answer.back()), expected.state);
  if (!layer.dy.defined()) return;
  const auto [dr, dw, dk, dv, da, db, dstate] = br::reference::rwkv7_backward(
      tokens_of(layer.dy), {}, in[0], in[1], in[2], in[3], in[4], in[5], options);
  const br::Tensors grads{dr, dw, dk, dv, da, db};
  for (std::size_t i = 0; i < kState; ++i) {
    require(text('d', "rwkvab"[i]), tokens_of(answer[i + 1]), grads[i]);
  }
  if (options.state.defined()) require("dstate", state_of(answer[kState + 1]), dstate);
}

// Heads do not mix, so three are followed through a whole sequence: the first token's first, the last token's
// last, and a random one. So are the first and last sequence, which may be empty.
void check(const Layer& layer, const Sizes& starts, const br::Tensors& answer) {
  const auto sequence_of = [&](std::int64_t token) {
    return std::ranges::upper_bound(starts, token) - starts.begin() - 1;
  };
  const std::int64_t last_token = starts.back() - 1;
  const std::int64_t last_head = layer.inputs[0].size(2) - 1;
  const std::set<std::pair<std::int64_t, std::int64_t>> samples{
      {0, 0},
      {sequence_of(0), 0},
      {sequence_of(draw_between(0, last_token)), draw_between(0, last_head)},
      {sequence_of(last_token), last_head},
      {std::ssize(starts) - 2, last_head}};
  for (const auto& [sequence, head] : samples) check_head(layer, starts, answer, sequence, head);
}

// Forward reads six tensors like `r` and writes one. Backward reads seven and writes six.
Call memory_floor(const br::Tensor& r, bool backward, Machine& machine) {
  const br::Tensor read = br::ones({backward ? 7 : 6, r.numel()}, r.options());
  const br::Tensor written = br::ones({backward ? 6 : 1, r.numel()}, r.options());
  return {"memory", [read, written, backward, &machine] {
            machine.read_write({.read = read.slice(0, 0, 6), .written = written.slice(0, 0, 1)});
            if (backward) machine.read_write({.read = read, .written = written});
          }};
}

Fixture set_up(const Case& c, Machine& machine) {
  const auto [batch, length, heads, width] = std::tie(c.shape[0], c.shape[1], c.shape[2], c.shape[3]);
  const bool packed = c.variant == "packed";
  const bool backward = !c.has(kForward);
  const br::Device device = machine.device();
  const br::Options data{.dtype = c.dtype, .device = device};
  const br::Shape shape{packed ? 1 : batch, packed ? batch * length : length, heads, width};
  const Sizes starts = packed
                           ? draw_boundaries(batch * length, batch)
                           : (br::arange(batch + 1) * static_cast<double>(length)).to_vector<std::int64_t>();
  const br::Tensor cu_seqlens =
      packed ? br::tensor(starts, {.dtype = br::i32, .device = device}) : br::Tensor{};
  Layer layer{[cu_seqlens](const br::Tensors& in) { return run(cu_seqlens, in).y; },
              draw_inputs(shape, c.dtype, device, c.variant == "strong"),
              backward ? br::randn(shape, data) : br::Tensor{}};

  std::vector<Call> floors{memory_floor(layer.inputs[0], backward, machine)};
  std::size_t bytes = (backward ? 20 : 7) * bytes_of(layer.inputs[0]).size();
  if (c.variant == "cached") {
    const br::Tensor state = br::randn({batch, heads, width, width}, {.device = device});
    layer.inputs.push_back(state);
    floors.push_back({"copy", [state, &machine] { machine.copy(state, br::empty_like(state)); }});
    bytes += (backward ? 4 : 2) * bytes_of(state).size();
  }
  const auto with_final_state = [layer, cu_seqlens] {
    br::Tensors answer = layer();
    answer.push_back(run(cu_seqlens, layer.inputs).state);
    return answer;
  };
  return {.answer = with_final_state,
          .check = [layer, starts](const br::Tensors& answer) { check(layer, starts, answer); },
          .passes = {layer.as_pass()},
          .floors = floors,
          .work = {static_cast<double>(bytes), Work::Unit::byte},
          .group_sizes = packed ? lengths_between(starts) : Sizes{}};
}

}  // namespace

Benchmark rwkv7_benchmark() {
  constexpr auto kGpu = Workload::SizedFor::gpu;
  constexpr auto kCpu = Workload::SizedFor::cpu;
  return {.name = "rwkv7",
          .summary = "RWKV-7's recurrence: forward, and forward with backward",
          .axes = {"batch", "length", "heads", "width"},
          .variants = {"weak", "strong", "packed", "cached"},
          .default_variants = {"weak"},
          .default_gpu_dtypes = {br::bf16},
          .switches = {forward_switch()},
          .workloads = forward_and_both({{"wide", {8, 4096, 64, 64}, kGpu, {"weak", "strong", "packed"}},
                                         {"small", {16, 1024, 12, 64}, kGpu, {"weak", "strong", "packed"}},
                                         {"small", {16, 1024, 12, 64}, kGpu, {}, {br::f16, br::f32}},
                                         {"long", {1, 16384, 32, 64}, kGpu, {"weak", "strong"}},
                                         {"odd", {3, 3001, 9, 64}},
                                         {"odd-width", {3, 3001, 9, 40}},
                                         {"decode", {256, 1, 64, 64}, kGpu, {"cached"}, {}, {kForward}},
                                         {"decode", {1, 1, 64, 64}, kGpu, {"cached"}, {}, {kForward}},
                                         {"cpu-small", {1, 1024, 12, 64}, kCpu, {"weak", "strong"}},
                                         {"cpu-batch", {16, 128, 4, 64}, kCpu, {"weak", "packed"}},
                                         {"cpu-odd", {3, 301, 5, 40}, kCpu},
                                         {"cpu-decode", {256, 1, 12, 64}, kCpu, {"cached"}, {}, {kForward}},
                                         {"cpu-decode", {1, 1, 12, 64}, kCpu, {"cached"}, {}, {kForward}}}),
          .set_up = set_up};
}

}  // namespace bench
