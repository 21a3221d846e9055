#include <backreel/elementwise.h>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"

namespace bench {
namespace {

// The elements are so few that the time goes into recording, dispatch and launches.
struct Chain {
  std::int64_t ops;
  double factor;
  br::Tensor x, dy;
  br::Tensor w = {};  // Holds the factor, unless that is passed as a scalar.

  bool tracks_w() const { return w.defined() && w.requires_grad(); }

  // y, dx, and dw if w is tracked.
  br::Tensors forward_and_backward() {
    br::Tensor y = x;
    for (std::int64_t i = 0; i < ops; ++i) y = w.defined() ? y * w : y * factor;
    y.backward(dy);
    br::Tensors answer{y.detach(), x.grad()};
    x.clear_grad();
    if (!tracks_w()) return answer;
    answer.push_back(w.grad());
    w.clear_grad();
    return answer;
  }
};

Chain make_chain(const Case& c, br::Device device) {
  const br::Options data{.dtype = c.dtype, .device = device};
  const br::Shape shape{c.shape[1]};
  Chain chain{.ops = c.shape[0],
              .factor = 1.0001,
              .x = (br::rand(shape, data) + 1).set_requires_grad(),
              .dy = br::rand(shape, data) + 1};
  if (c.variant == "scalar") return chain;
  chain.w = br::full(shape, chain.factor, data).set_requires_grad(c.variant == "tracked");
  return chain;
}

// Against the closed form. Each op may add a rounding to y and dx, and one more to dw.
void check(const Chain& chain, const br::Tensors& answer) {
  const auto exact = [](const br::Tensor& tensor) {
    return tensor.detach().to(br::Device::cpu()).to(br::f64);
  };
  const auto ops = static_cast<double>(chain.ops);
  const double factor = static_cast<float>(chain.factor);
  const double power = std::pow(factor, ops);
  const auto require = [&](const std::string& what, const br::Tensor& actual, const br::Tensor& expected) {
    require_all_close(what, exact(actual) / expected, br::ones_like(expected), {.atol = (ops + 1) * 0x1p-23});
  };
  require("y", answer[0], exact(chain.x) * power);
  require("dx", answer[1], exact(chain.dy) * power);
  if (chain.tracks_w()) require("dw", answer[2], exact(chain.x) * exact(chain.dy) * (ops * power / factor));
}

// For each op, one bare pass over the elements forward and one backward.
Call bare_floor(const Chain& chain, Machine& machine) {
  const Traffic traffic{.read = chain.dy, .written = br::empty_like(chain.dy)};
  return {"bare", [traffic, passes = 2 * chain.ops, &machine] {
            for (std::int64_t i = 0; i < passes; ++i) machine.read_write(traffic);
          }};
}

Fixture set_up(const Case& c, Machine& machine) {
  const Chain chain = make_chain(c, machine.device());
  const auto both = [own = chain]() mutable { return own.forward_and_backward(); };
  return {.answer = both,
          .check = [chain](const br::Tensors& answer) { check(chain, answer); },
          .passes = {{"both", both}},
          .floors = {bare_floor(chain, machine)},
          .work = {static_cast<double>(chain.ops), Work::Unit::op}};
}

std::string why_invalid(const Case& c) {
  constexpr std::int64_t kMaxOps = 500'000;
  if (c.dtype != br::f32) return "the dtype must be f32, since 16 bits round the factor to 1";
  return c.shape[0] > kMaxOps ? "there must be at most 500000 ops, or the product overflows" : "";
}

}  // namespace

Benchmark tape_benchmark() {
  const Names variants{"scalar", "constant", "tracked"};
  return {.name = "tape",
          .summary = "Forward and backward of a chain of small multiplies",
          .axes = {"ops", "elements"},
          .variants = variants,
          .default_variants = variants,
          .default_gpu_dtypes = {br::f32},
          .workloads = {{"chain", {2000, 16}}, {"chain", {2000, 16}, Workload::SizedFor::cpu}},
          .set_up = set_up,
          .why_invalid = why_invalid};
}

}  // namespace bench
