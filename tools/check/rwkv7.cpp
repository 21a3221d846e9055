#include <backreel/elementwise.h>
#include <backreel/reductions.h>
#include <backreel/reference.h>

#include <algorithm>

#include "tools/check/commands.h"
#include "tools/check/rwkv7_scales.h"
#include "tools/check/verdict.h"

namespace checker {
namespace {

const std::vector<Op::AnyOf> kUpstream{Op::AnyOf{"dy", "dstate_out"}};

std::vector<std::int64_t> starts_of(const Tensor& r, const Tensor& cu_seqlens) {
  if (cu_seqlens.defined()) return cu_seqlens.to_vector<std::int64_t>();
  std::vector<std::int64_t> starts;
  for (std::int64_t i = 0; i <= r.size(0); ++i) starts.push_back(i * r.size(1));
  return starts;
}

// A position in [B, T, H, width], in words that show a boundary between sequences or chunks.
std::string place_of_token(const std::vector<std::int64_t>& starts, const br::Shape& shape,
                           std::int64_t position) {
  const std::int64_t token = position / shape[3] / shape[2];
  const auto next = std::ranges::upper_bound(starts, token);
  return message("token ", token - next[-1], " of the ", *next - next[-1], " in sequence ",
                 next - starts.begin() - 1, ", head ", position / shape[3] % shape[2], ", channel ",
                 position % shape[3]);
}

std::string place_in_state(const br::Shape& shape, std::int64_t position) {
  const std::int64_t matrix = position / shape[3] / shape[2];
  return message("sequence ", matrix / shape[1], ", head ", matrix % shape[1], ", row ",
                 position / shape[3] % shape[2], ", column ", position % shape[3]);
}

}  // namespace

const Op kRwkv7{"rwkv7",
                {"r", "w", "k", "v", "a", "b"},
                {"cu_seqlens", "state", "dy", "dstate_out"},
                {{"y"},
                 {"state_out"},
                 {"dr", kUpstream},
                 {"dw", kUpstream},
                 {"dk", kUpstream},
                 {"dv", kUpstream},
                 {"da", kUpstream},
                 {"db", kUpstream},
                 {"dstate", kUpstream}}};

bool check_rwkv7(const Flags& flags, std::ostream& out) {
  const Case given(kRwkv7, flags);
  const auto wide = [&](const std::string& name) {
    return given.has(name) ? given.floats(name).to(br::f64).contiguous() : Tensor{};
  };
  // From the file's layout of a state to rwkv7's, or back.
  const auto flipped = [&](const Tensor& state) {
    return flags.transposed && state.defined() && state.dim() == 4 ? state.transpose(2, 3).contiguous()
                                                                   : state;
  };
  // The reference would name the shape that it gets, which is not the file's.
  for (const std::string name : {"state", "dstate_out"}) {
    if (!flags.transposed || !given.has(name) || given["r"].dim() != 4 || given["v"].dim() != 4) continue;
    const Tensor state = given[name];
    kChecks.that(
        state.dim() == 4 && state.size(2) == given["v"].size(3) && state.size(3) == given["r"].size(3),
        "with --transposed, ", name, " must be [sequences, H, V, K] with V = ", given["v"].size(3),
        " and K = ", given["r"].size(3), ", but is ", state.shape());
  }
  Rwkv7Inputs in{wide("r"),
                 wide("w"),
                 wide("k"),
                 wide("v"),
                 wide("a"),
                 wide("b"),
                 flipped(wide("state")),
                 wide("dy"),
                 flipped(wide("dstate_out")),
                 {},
                 flags.scale.value_or(1)};
  const auto positive = br::sum(in.w > 0).item<std::int64_t>();
  kChecks.that(positive == 0, "w must be the logarithm of the decay, from -inf to 0, but ", positive,
               " of its values are positive. Save log(w) if yours is the decay, or -exp(w) if the decay is "
               "exp(-exp(w))");
  const br::Rwkv7Options options{.cu_seqlens = given["cu_seqlens"], .state = in.state, .scale = in.scale};
  const br::Rwkv7 expected = br::reference::rwkv7(in.r, in.w, in.k, in.v, in.a, in.b, options);
  if (in.dstate_out.defined() && !in.dy.defined()) in.dy = br::zeros_like(in.v);
  const br::reference::Rwkv7Grads grads =
      in.dy.defined()
          ? br::reference::rwkv7_backward(in.dy, in.dstate_out, in.r, in.w, in.k, in.v, in.a, in.b, options)
          : br::reference::Rwkv7Grads{};
  in.starts = starts_of(in.r, options.cu_seqlens);
  const Rwkv7Scales scales = rwkv7_scales(in);

  Verdict verdict(flags, given);
  const auto add = [&](const std::string& name, const Tensor& right, const Tensor& scale,
                       const Verdict::Place& place) {
    if (!given.has(name)) return;
    verdict.add_computed(name, given[name], right, br::maximum(scale, br::abs(right)), place);
  };
  const auto add_tokens = [&](const std::string& name, const Tensor& right, const Tensor& scale) {
    add(name, right, scale,
        [&](std::int64_t position) { return place_of_token(in.starts, right.shape(), position); });
  };
  const auto add_state = [&](const std::string& name, const Tensor& right, const Tensor& scale) {
    const Tensor stored = flipped(right);
    add(name, stored, flipped(scale),
        [&](std::int64_t position) { return place_in_state(stored.shape(), position); });
  };
  add_tokens("y", expected.y, scales.y);
  add_state("state_out", expected.state, scales.state_out);
  add_tokens("dr", grads.dr, scales.dr);
  add_tokens("dw", grads.dw, scales.dw);
  add_tokens("dk", grads.dk, scales.dk);
  add_tokens("dv", grads.dv, scales.dv);
  add_tokens("da", grads.da, scales.da);
  add_tokens("db", grads.db, scales.db);
  add_state("dstate", grads.dstate, scales.dstate);
  return verdict.print(out);
}

}  // namespace checker
