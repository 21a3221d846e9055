#include "model.h"

#include <cmath>
#include <utility>

namespace published {

// Takes weights from the source, and lists them in the model.
class Model::Loader {
 public:
  Loader(Model& model, const WeightSource& source, std::int64_t rank)
      : model_(model), source_(source), rank_(rank) {}

  using Parts = std::vector<std::pair<std::string, br::Shape>>;

  br::Tensor weight(const std::string& name, const br::Shape& shape) { return joined(name, {{name, shape}}); }

  // Projections of one input are stacked, so that one GEMM serves them all.
  Linear linear(const std::string& name, const Parts& projections, bool has_bias) {
    Parts weights;
    Parts biases;
    for (const auto& [part, shape] : projections) {
      weights.emplace_back(part + ".weight", shape);
      biases.emplace_back(part + ".bias", br::Shape{shape[0]});
    }
    Linear linear{.weight = joined(name + ".weight", weights)};
    if (has_bias) linear.bias = joined(name + ".bias", biases);
    if (rank_ == 0) return linear;

    // lora_b starts at zero, so training starts from the published model.
    br::Shape a = linear.weight.shape();
    br::Shape b = a;
    a[a.size() - 2] = b[b.size() - 1] = rank_;
    const double bound = 1 / std::sqrt(linear.weight.size(-1));
    const br::Tensor uniform = (br::rand(a, {.device = linear.weight.device()}) * (2 * bound)) - bound;
    model_.parameters_[name + ".lora_a"] = linear.lora_a = uniform.to(linear.weight.dtype());
    model_.parameters_[name + ".lora_b"] = linear.lora_b = br::zeros(b, linear.weight.options());
    return linear;
  }
  Linear linear(const std::string& name, const br::Shape& shape, bool has_bias) {
    return linear(name, {{name, shape}}, has_bias);
  }

 private:
  br::Tensor joined(const std::string& name, const Parts& parts) {
    br::Tensors pieces;
    for (const auto& [part, shape] : parts) pieces.push_back(source_(part, shape));
    const br::Tensor whole = pieces.size() == 1 ? pieces[0] : br::cat(pieces);
    for (std::int64_t row = 0; const auto& [part, shape] : parts) {
      model_.weights_[part] = whole.detach().slice(0, row, row + shape[0]);
      row += shape[0];
    }
    if (rank_ == 0) model_.parameters_[name] = whole;
    return whole;
  }

  Model& model_;
  const WeightSource& source_;
  std::int64_t rank_;
};

Model::Model(Config config, const WeightSource& source, std::int64_t lora_rank) : config_(std::move(config)) {
  Loader load(*this, source, lora_rank);
  const Config& c = config_;
  embedding_ = load.weight("model.embed_tokens.weight", {c.vocabulary, c.width});
  for (std::int64_t i = 0; i < c.layers; ++i) {
    const std::string name = "model.layers." + std::to_string(i) + ".";
    Layer& layer = layers_.emplace_back();
    layer.attention_gain = load.weight(name + "input_layernorm.weight", {c.width});
    layer.qkv = load.linear(name + "self_attn.qkv_proj",
                            {{name + "self_attn.q_proj", {c.heads * c.head_width, c.width}},
                             {name + "self_attn.k_proj", {c.kv_heads * c.head_width, c.width}},
                             {name + "self_attn.v_proj", {c.kv_heads * c.head_width, c.width}}},
                            c.attention_bias);
    layer.out = load.linear(name + "self_attn.o_proj", {c.width, c.heads * c.head_width}, c.attention_bias);
    layer.mlp_gain = load.weight(name + "post_attention_layernorm.weight", {c.width});
    if (c.experts > 0) {
      const std::string moe = name + "block_sparse_moe.";
      layer.router = load.weight(moe + "router.layer.weight", {c.experts, c.width});
      layer.gate_up = load.linear(moe + "input_linear", {c.experts, 2 * c.hidden, c.width}, false);
      layer.down = load.linear(moe + "output_linear", {c.experts, c.width, c.hidden}, false);
    } else {
      layer.gate_up = load.linear(
          name + "mlp.gate_up_proj",
          {{name + "mlp.gate_proj", {c.hidden, c.width}}, {name + "mlp.up_proj", {c.hidden, c.width}}},
          c.mlp_bias);
      layer.down = load.linear(name + "mlp.down_proj", {c.width, c.hidden}, c.mlp_bias);
    }
  }
  final_gain_ = load.weight("model.norm.weight", {c.width});
  head_ = c.tied_head ? embedding_ : load.weight("lm_head.weight", {c.vocabulary, c.width});
  rope_.frequencies = br::tensor(c.rope_frequencies, {.device = device()});
}

// addmm adds the residual in the GEMM's own pass.
br::Tensor Model::Linear::operator()(const br::Tensor& x, const br::Tensor& residual) const {
  const br::Tensor y = residual.defined()
                           ? br::addmm(bias.defined() ? residual + bias : residual, x, weight.transpose(0, 1))
                           : br::linear(x, weight, bias);
  return lora_a.defined() ? br::addmm(y, br::linear(x, lora_a), lora_b.transpose(0, 1)) : y;
}

br::Tensor Model::Linear::by_expert(const br::Tensor& rows, const br::Routing& routing) const {
  const auto times = [&](const br::Tensor& x, const br::Tensor& matrices) {
    return br::gmm(x, matrices, routing.batch_sizes(), {.trans_b = true});
  };
  return times(rows, weight) + times(times(rows, lora_a), lora_b);
}

// Granite multiplies each contribution to x by a constant. Dividing x by it, once, comes to the same, since
// only norms read x. Their eps is scaled to match.
br::Tensor Model::embed(const br::Tensor& tokens) const {
  br::Tensor x = br::embedding(tokens, embedding_);
  if (config_.pad_token && x.requires_grad()) {  // Its row gets no gradient from here, as in transformers.
    const br::Tensor is_pad = tokens.to(device()) == static_cast<double>(*config_.pad_token);
    x = br::where(is_pad.unsqueeze(-1), x.detach(), x);
  }
  const double scale = config_.embedding_multiplier / config_.residual_multiplier;
  return scale == 1 ? x : x * scale;
}

br::Tensor Model::norm(const br::Tensor& x, const br::Tensor& gain) const {
  return br::rms_norm(x, gain, config_.norm_eps / std::pow(config_.residual_multiplier, 2));
}

// Scaling the head's input scales the logits, which training never holds.
br::Tensor Model::final_norm(const br::Tensor& x) const {
  const br::Tensor y = norm(x, final_gain_);
  return config_.logits_scaling == 1 ? y : y / config_.logits_scaling;
}

br::Tensor Model::attend(std::size_t index, const br::Tensor& x, const br::Tensor& positions,
                         const Cache* cache) const {
  const Layer& layer = layers_[index];
  const br::Tensor qkv =
      layer.qkv(norm(x, layer.attention_gain)).reshape({x.size(0), x.size(1), -1, config_.head_width});
  const br::Tensor qk = br::rope(qkv.slice(2, 0, -config_.kv_heads), positions, rope_);
  br::Tensor k = qk.slice(2, config_.heads);
  br::Tensor v = qkv.slice(2, -config_.kv_heads);
  br::AttentionOptions options{.causal = true, .scale = config_.attention_scale};
  if (cache != nullptr) {
    br::append_to_cache(cache->keys[index], cache->values[index], k, v, positions.slice(0, 0, 1));
    k = cache->keys[index];
    v = cache->values[index];
    options.kv_lengths = cache->length;
  } else {
    v = v.contiguous();  // A view would keep all of qkv until backward.
  }
  // Once the last layer has filled its cache, only the last token matters.
  const bool is_last = cache != nullptr && index + 1 == layers_.size();
  const auto needed = [is_last](const br::Tensor& all) { return is_last ? all.slice(1, -1) : all; };
  const br::Tensor y = br::attention(needed(qk.slice(2, 0, config_.heads)), k, v, options);
  return layer.out(y.reshape({y.size(0), y.size(1), -1}), needed(x));
}

br::Tensor Model::feed_forward(const Layer& layer, const br::Tensor& x) const {
  const auto activate = [this](const br::Tensor& gate_up) {
    const br::Tensors halves = br::split(gate_up, config_.hidden, -1);
    return br::swiglu(halves[0], halves[1]);
  };
  if (config_.experts == 0) return layer.down(activate(layer.gate_up(norm(x, layer.mlp_gain))), x);

  const br::Tensor tokens = x.reshape({-1, config_.width});
  const br::Tensor normed = norm(tokens, layer.mlp_gain);
  const auto [experts, weights] = br::route(br::linear(normed, layer.router), config_.choices);
  if (!layer.gate_up.lora_a.defined()) {
    return br::moe(normed, experts, weights, layer.gate_up.weight, layer.down.weight, {.residual = tokens})
        .reshape(x.shape());
  }
  // moe has no adapters, and merging them first would cost a copy and a gradient of every frozen matrix.
  const br::Routing routing(experts, config_.experts);
  const br::Tensor hidden = activate(layer.gate_up.by_expert(routing.dispatch(normed), routing));
  const br::Tensor outputs = layer.down.by_expert(hidden, routing);
  return routing.combine(outputs, weights, tokens).reshape(x.shape());
}

br::Tensor Model::loss(const br::Tensor& tokens, const br::Tensor& targets, bool recompute) const {
  const br::Tensor positions = br::arange(tokens.size(1), {.device = device()});
  br::Tensor x = embed(tokens);
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const br::Function layer = [this, i, positions](const br::Tensors& in) {
      return feed_forward(layers_[i], attend(i, in[0], positions, nullptr));
    };
    x = recompute ? br::checkpoint(layer, {x}) : layer({x});
  }
  return br::linear_cross_entropy(final_norm(x).reshape({-1, config_.width}), head_, targets.reshape({-1}));
}

// Attention never reads past the length, so the cache need not be cleared.
Cache Model::new_cache(std::int64_t capacity) const {
  Cache cache{.keys = br::Tensors(layers_.size()),
              .values = br::Tensors(layers_.size()),
              .length = br::zeros({1}, {.dtype = br::i64, .device = device()})};
  const br::Shape shape{1, capacity, config_.kv_heads, config_.head_width};
  for (br::Tensor& keys : cache.keys) keys = br::empty(shape, embedding_.options());
  for (br::Tensor& values : cache.values) values = br::empty(shape, embedding_.options());
  return cache;
}

br::Tensor Model::next_logits(const br::Tensor& tokens, Cache& cache) const {
  const br::NoGrad no_grad;
  const br::Tensor positions = cache.length + br::arange(tokens.size(1), {.device = device()});
  cache.length.copy_(positions.slice(0, -1) + 1);
  br::Tensor x = embed(tokens);
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    x = feed_forward(layers_[i], attend(i, x, positions, &cache));
  }
  return br::linear(final_norm(x), head_).reshape({-1});
}

void Model::merge_adapters() {
  const br::NoGrad no_grad;
  for (Layer& layer : layers_) {
    for (Linear* linear : {&layer.qkv, &layer.out, &layer.gate_up, &layer.down}) {
      if (!linear->lora_a.defined()) continue;
      linear->weight.copy_(linear->weight + br::matmul(linear->lora_b, linear->lora_a));
      *linear = {.weight = linear->weight, .bias = linear->bias};
    }
  }
}

}  // namespace published
