#include "examples/train_language_model/rwkv7_block.h"

#include <optional>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/floors.h"
#include "bench/ops/layer.h"

namespace bench {
namespace {

constexpr double kDyDeviation = 1.0 / 16;

// A second layer, since all but the first also mix in the first one's values.
lm::Rwkv7Block make_block(const Case& c, br::DType dtype, br::Device device) {
  return {
      {.width = c.shape[2] * c.shape[3], .head_width = c.shape[3], .layer = 1, .layers = 2}, dtype, device};
}

// Its inputs are x and the first layer's values.
Layer layer_of(const lm::Rwkv7Block& block, const br::Tensors& inputs, const br::Tensor& dy) {
  const auto function = [block, backward = dy.defined()](const br::Tensors& in) {
    for (auto [name, parameter] : block.parameters()) parameter.clear_grad();
    std::optional<br::NoGrad> no_grad;
    if (!backward) no_grad.emplace();
    return block(in[0], {.v_first = in[1]}).y;
  };
  return {function, inputs, dy};
}

br::Tensors answer_of(const lm::Rwkv7Block& block, const Layer& layer) {
  br::Tensors answer = layer();
  if (!layer.dy.defined()) return answer;
  for (const auto& [name, parameter] : block.parameters()) answer.push_back(parameter.grad());
  return answer;
}

// Against the same block in a wider dtype, which takes other kernels.
void check(const Case& c, const lm::Rwkv7Block& block, const Layer& layer, const br::Tensors& answer) {
  const br::DType wide = c.dtype == br::f32 ? br::f64 : br::f32;
  const lm::Rwkv7Block wider = make_block(c, wide, layer.inputs[0].device());
  Names names{"the output", "dx", "v_first's gradient"};
  for (const auto& [name, parameter] : block.parameters()) {
    wider.parameters().at(name).detach().copy_(parameter.detach());
    names.push_back(name + "'s gradient");
  }
  const br::Tensors expected =
      answer_of(wider, layer_of(wider, {layer.inputs[0].to(wide), layer.inputs[1].to(wide)},
                                layer.dy.defined() ? layer.dy.to(wide) : layer.dy));
  for (std::size_t i = 0; i < expected.size(); ++i) require_near(names[i], answer[i], expected[i], 8);
}

Fixture set_up(const Case& c, Machine& machine) {
  const auto [batch, length, heads, head_width] = std::tie(c.shape[0], c.shape[1], c.shape[2], c.shape[3]);
  const std::int64_t width = heads * head_width;
  const bool backward = !c.has(kForward);
  const br::Options data{.dtype = c.dtype, .device = machine.device()};
  const lm::Rwkv7Block block = make_block(c, c.dtype, machine.device());
  std::int64_t matrix_weights = 0;
  std::size_t parameter_bytes = 0;
  for (const auto& [name, parameter] : block.parameters()) {
    parameter_bytes += bytes_of(parameter).size();
    if (!name.ends_with(".weight") || name.starts_with("g_norm")) continue;
    // Some matrices start as zeros, which would make most gradients zero too.
    parameter.detach().copy_(br::randn(parameter.shape(), data) / std::sqrt(parameter.size(1)));
    matrix_weights += parameter.numel();
  }
  const br::Tensor x = br::randn({batch, length, width}, data);
  const Layer layer = layer_of(block, {x, br::randn(br::Shape(c.shape), data)},
                               backward ? br::randn(x.shape(), data) * kDyDeviation : br::Tensor{});
  Call pass = layer.as_pass();
  pass.memory = Memory{.peak = pass.memory.value_or(Memory{}).peak + parameter_bytes};
  const br::Tensor all_matrices = br::randn({width, matrix_weights / width}, data);
  return {
      .answer = [block, layer] { return answer_of(block, layer); },
      .check = [c, block, layer](const br::Tensors& answer) { check(c, block, layer, answer); },
      .passes = {pass},
      .floors = {product_floor(x.reshape({-1, width}), all_matrices, backward, machine)},
      .work = {(backward ? 6 : 2) * static_cast<double>(batch * length * matrix_weights), Work::Unit::flop}};
}

}  // namespace

Benchmark rwkv7_block_benchmark() {
  return {.name = "rwkv7_block",
          .summary = "The language model's RWKV-7 block: forward, and forward with backward",
          .axes = {"batch", "length", "heads", "width"},
          .variants = {"normal"},
          .default_variants = {"normal"},
          .default_gpu_dtypes = {br::bf16},
          .switches = {forward_switch()},
          .workloads = forward_and_both({{"small", {16, 1024, 12, 64}},
                                         {"medium", {8, 4096, 32, 64}},
                                         {"odd", {3, 3001, 9, 64}},
                                         {"cpu-small", {2, 256, 4, 64}, Workload::SizedFor::cpu}}),
          .set_up = set_up};
}

}  // namespace bench
