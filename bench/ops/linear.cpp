#include <backreel/elementwise.h>
#include <backreel/matmul.h>
#include <backreel/reference.h>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"
#include "bench/harness/floors.h"
#include "bench/ops/layer.h"

namespace bench {
namespace {

constexpr std::int64_t kAlignment = 64;

// An element of a @ b needs one row and one column, so a sampled block is a small product of its own.
void check_product(const std::string& what, const br::Tensor& actual, const br::Tensor& a,
                   const br::Tensor& b) {
  const Sizes rows = sample_positions(a.size(0));
  const Sizes columns = sample_positions(b.size(1));
  const br::Tensor expected =
      br::reference::gmm(pick(a, 0, rows), pick(b, 1, columns).unsqueeze(0), br::tensor({std::ssize(rows)}));
  require_near("a sample of " + what, pick(pick(actual, 0, rows), 1, columns), expected);
}

Fixture set_up(const Case& c, Machine& machine) {
  const std::int64_t rows = c.shape[0];
  const std::int64_t in = c.shape[1];
  const std::int64_t out = c.shape[2];
  const bool out_first = c.variant == "out-in";
  const br::Options data{.dtype = c.dtype, .device = machine.device()};
  const auto weight_of = [&](const br::Shape& shape) { return br::randn(shape, data) / std::sqrt(in); };
  const Layer layer{
      [out_first](const br::Tensors& t) {
        return out_first ? br::linear(t[0], t[1]) : br::matmul(t[0], t[1]);
      },
      {br::randn({rows, in}, data), weight_of(out_first ? br::Shape{out, in} : br::Shape{in, out})},
      c.has(kForward) ? br::Tensor{} : br::randn({rows, out}, data)};

  const auto check = [layer, out_first](const br::Tensors& answer) {
    const auto in_first = [&](const br::Tensor& matrix) {
      return out_first ? matrix.transpose(0, 1) : matrix;
    };
    const br::Tensor& x = layer.inputs[0];
    const br::Tensor weight = in_first(layer.inputs[1]);
    check_product("the output", answer[0], x, weight);
    if (!layer.dy.defined()) return;
    check_product("dx", answer[1], layer.dy, weight.transpose(0, 1));
    check_product("the weight's gradient", in_first(answer[2]), x.transpose(0, 1), layer.dy);
  };
  const br::Tensor aligned = weight_of({rounded_up(in, kAlignment), rounded_up(out, kAlignment)});
  return {
      .answer = layer,
      .check = check,
      .passes = {layer.as_pass()},
      .floors = {product_floor(br::randn({rows, aligned.size(0)}, data), aligned, !c.has(kForward), machine)},
      .work = {(c.has(kForward) ? 2 : 6) * static_cast<double>(rows * in) * static_cast<double>(out),
               Work::Unit::flop}};
}

}  // namespace

Benchmark linear_benchmark() {
  constexpr auto kGpu = Workload::SizedFor::gpu;
  constexpr auto kCpu = Workload::SizedFor::cpu;
  return {.name = "linear",
          .summary = "A linear layer, beside aligned products with an [in, out] weight",
          .axes = {"rows", "in", "out"},
          .variants = {"out-in", "in-out"},
          .default_variants = {"out-in"},
          .default_gpu_dtypes = {br::bf16},
          .switches = {forward_switch()},
          .workloads =
              forward_and_both({{"aligned", {16384, 1024, 49152}},
                                {"granite", {16384, 1024, 49155}, kGpu, {"out-in", "in-out"}},
                                {"odd", {8191, 1001, 4099}},
                                {"decode", {1, 1024, 49155}, kGpu, {}, {}, {kForward}},
                                {"cpu-prompt", {1024, 576, 1536}, kCpu},
                                {"cpu-decode", {1, 576, 1536}, kCpu, {}, {br::f32, br::bf16}, {kForward}},
                                {"cpu-decode", {1, 1024, 49155}, kCpu, {}, {br::f32, br::bf16}, {kForward}}}),
          .set_up = set_up};
}

}  // namespace bench
