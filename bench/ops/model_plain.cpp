#include "bench/ops/model_plain.h"

#include <cmath>

namespace bench {
namespace {

br::Tensor project(const br::Tensor& x, const br::Tensor& weight) {
  return br::matmul(x, weight.transpose(0, 1));
}

// The weights whose published names have one prefix.
struct Block {
  const published::Model& model;
  std::string prefix;

  br::Tensor weight(const std::string& name) const {
    return model.weights().at(prefix + name + ".weight").to(br::f32);
  }
  br::Tensor linear(const br::Tensor& x, const std::string& name) const {
    const br::Tensor y = project(x, weight(name));
    const auto bias = model.weights().find(prefix + name + ".bias");
    return bias == model.weights().end() ? y : y + bias->second.to(br::f32);
  }
  br::Tensor normalize(const br::Tensor& x, const std::string& gain) const {
    return x / br::sqrt(br::mean(x * x, -1, true) + model.config().norm_eps) * weight(gain);
  }
};

// x is [heads, length, width].
br::Tensor rotate(const br::Tensor& x, const std::vector<double>& frequencies) {
  const br::Tensor angles = br::arange(x.size(1)).to(br::f64).unsqueeze(1) * br::tensor(frequencies);
  const br::Tensor cos = br::cos(angles).to(br::f32).to(x.device());
  const br::Tensor sin = br::sin(angles).to(br::f32).to(x.device());
  const br::Tensor first = x.slice(2, 0, x.size(2) / 2);
  const br::Tensor second = x.slice(2, x.size(2) / 2);
  return br::cat({(first * cos) - (second * sin), (second * cos) + (first * sin)}, 2);
}

br::Tensor attend(const Block& layer, const br::Tensor& x) {
  const published::Config& c = layer.model.config();
  const auto heads_of = [&](const std::string& name) {
    return layer.linear(x, "self_attn." + name).reshape({x.size(0), -1, c.head_width}).transpose(0, 1);
  };
  const br::Tensor q = rotate(heads_of("q_proj"), c.rope_frequencies) *
                       c.attention_scale.value_or(1 / std::sqrt(c.head_width));
  const br::Tensor k = rotate(heads_of("k_proj"), c.rope_frequencies);
  const br::Tensor v = heads_of("v_proj");
  const br::Tensor positions = br::arange(x.size(0), {.device = x.device()});
  const br::Tensor mask =
      br::where(positions.unsqueeze(1) < positions, -HUGE_VAL, br::zeros({}, x.options()));
  br::Tensors heads;
  for (std::int64_t head = 0; head < c.heads; ++head) {
    const std::int64_t group = head / (c.heads / c.kv_heads);
    const br::Tensor scores = project(q.select(0, head), k.select(0, group)) + mask;
    heads.push_back(br::matmul(br::softmax(scores, -1), v.select(0, group)));
  }
  return layer.linear(br::cat(heads, 1), "self_attn.o_proj");
}

br::Tensor mlp(const br::Tensor& x, const br::Tensor& gate, const br::Tensor& up, const br::Tensor& down) {
  return project(br::silu(project(x, gate)) * project(x, up), down);
}

br::Tensor feed_forward(const Block& layer, const br::Tensor& x) {
  const published::Config& c = layer.model.config();
  if (c.experts == 0) {
    return layer.linear(br::silu(layer.linear(x, "mlp.gate_proj")) * layer.linear(x, "mlp.up_proj"),
                        "mlp.down_proj");
  }
  const br::Tensor scores = project(x, layer.weight("block_sparse_moe.router.layer"));
  const br::Tensor better = br::sum(scores.unsqueeze(1) > scores.unsqueeze(2), 2);
  const br::Tensor gates =
      br::softmax(br::where(better < static_cast<double>(c.choices), scores, -HUGE_VAL), -1);
  const br::Tensor gate_up = layer.weight("block_sparse_moe.input_linear");
  const br::Tensor down = layer.weight("block_sparse_moe.output_linear");
  br::Tensor total = br::zeros_like(x);
  for (std::int64_t expert = 0; expert < c.experts; ++expert) {
    const br::Tensor both = gate_up.select(0, expert);
    const br::Tensor y = mlp(x, both.slice(0, 0, c.hidden), both.slice(0, c.hidden), down.select(0, expert));
    total = total + (gates.slice(1, expert, expert + 1) * y);
  }
  return total;
}

}  // namespace

br::Tensor plain_logits(const published::Model& model, const br::Tensor& tokens, std::int64_t count) {
  const published::Config& c = model.config();
  const Block whole{model, "model."};
  const br::Tensor embedding = whole.weight("embed_tokens");
  br::Tensor x = br::index_select(embedding, 0, tokens) * c.embedding_multiplier;
  for (std::int64_t i = 0; i < c.layers; ++i) {
    const Block layer{model, "model.layers." + std::to_string(i) + "."};
    x = x + (attend(layer, layer.normalize(x, "input_layernorm")) * c.residual_multiplier);
    x = x + (feed_forward(layer, layer.normalize(x, "post_attention_layernorm")) * c.residual_multiplier);
  }
  const br::Tensor head = c.tied_head ? embedding : Block{model, ""}.weight("lm_head");
  return project(whole.normalize(x.slice(0, -count), "norm"), head) / c.logits_scaling;
}

double plain_loss(const published::Model& model, const br::Tensor& windows) {
  double total = 0;
  for (const br::Tensor& window : br::unbind(windows, 0)) {
    const br::Tensor logits = plain_logits(model, window.slice(0, 0, -1), window.numel() - 1);
    const br::Tensor of_targets = br::gather(logits, 1, window.slice(0, 1).unsqueeze(1));
    total += br::mean(br::logsumexp(logits, 1, true) - of_targets).item<double>();
  }
  return total / static_cast<double>(windows.size(0));
}

}  // namespace bench
