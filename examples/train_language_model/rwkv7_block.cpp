#include "rwkv7_block.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace lm {
namespace {

// A random matrix with orthonormal columns, by Gram-Schmidt, which needs f64. It is no wider than tall.
br::Tensor orthogonal(std::int64_t rows, std::int64_t columns, br::Device device) {
  const br::Tensor basis = br::randn({columns, rows}, {.dtype = br::f64, .device = device});
  for (std::int64_t i = 0; i < columns; ++i) {
    const br::Tensor done = basis.slice(0, 0, i);
    br::Tensor next = basis.select(0, i);
    next.copy_(br::normalize(next - br::matmul(br::matmul(done, next), done), 0));
  }
  return basis.transpose(0, 1).contiguous();
}

// The rank of a low-rank map grows as the root of the width, in steps of 32.
std::int64_t rank_for(std::int64_t width, double factor) {
  const std::int64_t steps = std::llrint(factor * std::sqrt(static_cast<double>(width)) / 32);
  return std::min(32 * std::max<std::int64_t>(steps, 1), width);
}

}  // namespace

Rwkv7Block::Rwkv7Block(const Config& config, br::DType dtype, br::Device device) : config_(config) {
  const std::int64_t width = config.width;
  if (config.head_width < 1 || width < 1 || width % config.head_width != 0) {
    throw std::invalid_argument("RWKV-7 needs whole heads of " + std::to_string(config.head_width) +
                                ", but the width is " + std::to_string(width));
  }
  const br::Options exact{.dtype = br::f64, .device = device};
  const br::Shape by_head{width / config.head_width, config.head_width};
  const auto add = [&](const std::string& name, const br::Tensor& values) {
    parameters_[name] = values.to(dtype).set_requires_grad();
  };
  // Each starts as its bias alone.
  const auto add_low_rank = [&](const std::string& name, double factor, const br::Tensor& bias) {
    const std::int64_t rank = rank_for(width, factor);
    add(name + ".lora.0.weight", br::zeros({rank, width}, exact));
    add(name + ".lora.2.weight", 0.1 * orthogonal(width, rank, device));
    if (bias.defined()) add(name + ".lora.2.bias", bias);
  };

  // The channels start out different, along the width and within each head, and so do the layers.
  const br::Tensor ramp = br::linspace(0, 1, width, exact);
  const br::Tensor centred = ramp - 0.5;
  const br::Tensor in_head = br::linspace(-1, 1, config.head_width, exact).expand(by_head).reshape({width});
  const br::Tensor zigzag = in_head * br::abs(in_head);
  const auto layer = static_cast<double>(config.layer);
  const auto layers = static_cast<double>(config.layers);
  const double depth = layer / std::max(layers - 1, 1.0);

  br::Tensors mu;
  for (const double power : {0.2, 0.9, 0.7, 0.7, 0.9, 0.2}) {
    mu.push_back(
        1 - br::pow(br::arange(width, exact) / static_cast<double>(width), power * (1 - (layer / layers))));
  }
  add("mu", br::stack(mu));
  add("r_proj.weight", orthogonal(width, width, device));
  add("k_proj.weight", 0.1 * orthogonal(width, width, device));
  add("v_proj.weight", orthogonal(width, width, device));
  add("o_proj.weight", br::zeros({width, width}, exact));
  const double head_scale = static_cast<double>(config.head_width) / 64;
  add_low_rank("w_lora", 2.5 * head_scale,
               (6 * br::pow(ramp, 1 + std::pow(depth, 0.3))) - 5.5 + (2.5 * zigzag));
  add_low_rank("a_lora", 2.5 * head_scale, (0.3 * zigzag) + (0.4 * centred) - 0.19);
  if (config.layer > 0) add_low_rank("v_lora", 1.7 * head_scale, 0.73 - (0.4 * centred));
  add_low_rank("g_lora", 5, {});
  add("k_k", (0.71 - (0.1 * centred)).reshape(by_head));
  add("k_a", br::full(by_head, 1.02, exact));
  add("r_k", br::full(by_head, -0.04, exact));
  add("g_norm.weight", br::full(by_head, std::pow((layer + 1) / layers, 0.7), exact));
  add("g_norm.bias", br::zeros(by_head, exact));
}

Rwkv7Block::Result Rwkv7Block::operator()(const br::Tensor& x, const Context& context) const {
  const auto at = [this](const std::string& name) { return parameters_.at(name); };
  const auto linear = [&](const std::string& name, const br::Tensor& in) {
    return br::linear(in, at(name + ".weight"),
                      parameters_.contains(name + ".bias") ? at(name + ".bias") : br::Tensor{});
  };
  const auto to_heads = [&](const std::string& name, const br::Tensor& in) {
    return linear(name, in).reshape(
        {x.size(0), x.size(1), config_.width / config_.head_width, config_.head_width});
  };

  const auto [mixes, token] =
      br::token_mixes(x, at("mu"), {.cu_seqlens = context.cu_seqlens, .cache = context.state.token});
  enum Mix : std::uint8_t { kR, kW, kK, kV, kRate, kGate };
  const br::Tensor r = to_heads("r_proj", mixes[kR]);
  const br::Tensor gate = to_heads("g_lora.lora.2", br::sigmoid(linear("g_lora.lora.0", mixes[kGate])));
  const bool is_first = config_.layer == 0;
  const auto [w, k, v, a, b] = br::rwkv7_inputs(
      {.w = to_heads("w_lora.lora.2", br::tanh(linear("w_lora.lora.0", mixes[kW]))),
       .k = to_heads("k_proj", mixes[kK]),
       .v = to_heads("v_proj", mixes[kV]),
       .rate = to_heads("a_lora.lora.2", linear("a_lora.lora.0", mixes[kRate])),
       .v_first = context.v_first,
       .v_share = is_first ? br::Tensor{} : to_heads("v_lora.lora.2", linear("v_lora.lora.0", mixes[kV]))},
      at("k_k"), at("k_a"));

  const auto [y, heads] =
      br::rwkv7(r, w, k, v, a, b, {.cu_seqlens = context.cu_seqlens, .state = context.state.heads});
  const br::Tensor out =
      br::rwkv7_output(y, r, k, v, gate, {at("g_norm.weight"), at("g_norm.bias"), at("r_k")},
                       1e-5 * static_cast<double>(config_.head_width));
  return {.y = linear("o_proj", out.reshape(x.shape())),
          .v_first = is_first ? v : context.v_first,
          .state = {token, heads}};
}

}  // namespace lm
