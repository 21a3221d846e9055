#include "model.h"

#include <cmath>
#include <stdexcept>

#include "text.h"

namespace lm {

Model::Model(const Size& size, br::DType dtype, br::Device device) : size_(size) {
  if (size.mixer != Mixer::shift && size.width % size.head_width() != 0) {
    throw std::invalid_argument(name_of(size.mixer) + " needs a width that is a multiple of 32, but it is " +
                                std::to_string(size.width));
  }
  // Beside rwkv7 and attention, only large matrices take weight decay.
  const auto add = [&](const std::string& name, const br::Tensor& leaf, bool is_large) {
    (is_large || size.mixer == Mixer::shift ? decayed_ : undecayed_).push_back(leaf);
    return named_parameters_[name] = parameters_.emplace_back(leaf);
  };
  // A parameter must be a leaf, so its values are scaled and cast before tracking starts.
  const br::Options on_device{.device = device};
  const auto parameter = [&](const std::string& name, const br::Tensor& values) {
    return add(name, values.to(dtype).set_requires_grad(), values.dim() > 1);
  };
  const auto gain = [&](const std::string& name) {
    return parameter(name, br::ones({size.width}, on_device));
  };
  const auto matrix = [&](const std::string& name, const br::Shape& shape, double scale = 1) {
    const auto fan_in = static_cast<double>(shape[shape.size() - 2]);
    return parameter(name, br::randn(shape, on_device) * (scale / std::sqrt(fan_in)));
  };

  embedding_ = parameter("embedding", br::randn({kVocabulary, size.width}, on_device));
  for (std::int64_t i = 0; i < size.layers; ++i) {
    const std::string prefix = "layers." + std::to_string(i) + ".";
    const std::string of_mixer = prefix + name_of(size.mixer) + ".";
    Layer& layer = layers_.emplace_back();
    layer.mix_gain = gain(prefix + "mix_gain");
    if (size.mixer == Mixer::rwkv7) {
      layer.rwkv7 = Rwkv7Block({size.width, size.head_width(), i, size.layers}, dtype, device);
      for (const auto& [name, leaf] : layer.rwkv7->parameters()) {
        add(of_mixer + name, leaf, Rwkv7Block::takes_weight_decay(name));
      }
    } else if (size.mixer == Mixer::attention) {
      layer.attention = AttentionBlock({size.width, size.head_width(), size.length}, dtype, device);
      for (const auto& [name, leaf] : layer.attention->parameters()) add(of_mixer + name, leaf, true);
    } else {
      layer.mu = parameter(prefix + "mu", br::linspace(0, 1, size.width, on_device));
      layer.mix = matrix(prefix + "mix", {size.width, size.width}, 0.5);
    }
    layer.expert_gain = gain(prefix + "expert_gain");
    layer.router = matrix(prefix + "router", {size.width, size.experts});
    layer.up = matrix(prefix + "up", {size.experts, size.width, size.hidden});
    layer.down = matrix(prefix + "down", {size.experts, size.hidden, size.width}, 0.5);
  }
  final_gain_ = gain("final_gain");
  head_ = matrix("head", {size.width, kVocabulary});
}

std::vector<br::ParameterGroup<br::AdamWOptions>> Model::parameter_groups() const {
  return {{decayed_, {.weight_decay = 0.1}}, {undecayed_, {.weight_decay = 0}}};
}

br::Tensor Model::Layer::mix_tokens(const br::Tensor& x, br::Tensor& v_first, LayerCache* cache) const {
  const br::Tensor normed = br::rms_norm(x, mix_gain);
  if (attention) return x + (*attention)(normed, cache != nullptr ? &cache->keyed : nullptr);
  if (rwkv7) {
    const auto state = cache != nullptr ? Rwkv7Block::State{cache->token, cache->heads} : Rwkv7Block::State{};
    const Rwkv7Block::Result result = (*rwkv7)(normed, {.v_first = v_first, .state = state});
    v_first = result.v_first;
    if (cache != nullptr) {
      cache->token.copy_(result.state.token);
      cache->heads.copy_(result.state.heads);
    }
    return x + result.y;
  }
  // mu interpolates each channel between this token and the one before it, which the cache may have to
  // supply.
  if (cache == nullptr) return br::addmm(x, br::token_mix(normed, mu), mix);
  const br::Shifted shifted = br::token_shift_cached(normed, {.cache = cache->token});
  cache->token.copy_(shifted.cache);
  return br::addmm(x, normed + mu * shifted.y, mix);
}

// The matrices are stored as [experts, in, out], and moe takes their transposes without a copy.
br::Tensor Model::Layer::moe(const br::Tensor& x) const {
  const br::Tensor tokens = x.reshape({-1, x.size(-1)});
  const br::Tensor normed = br::rms_norm(tokens, expert_gain);
  const br::Route chosen = br::route(br::matmul(normed, router), 2);
  return br::moe(normed, chosen.experts, chosen.weights, up.transpose(1, 2), down.transpose(1, 2),
                 {.activation = br::ExpertActivation::squared_relu, .residual = tokens})
      .reshape(x.shape());
}

br::Tensor Model::logits(const br::Tensor& bytes, const ForwardOptions& options) const {
  // What passes between layers: x, and then RWKV-7's v_first once there is one.
  br::Tensors stream{br::embedding(bytes, embedding_)};
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    LayerCache* cache = options.caches != nullptr ? &options.caches->at(i) : nullptr;
    const br::MultiFunction layer = [&own = layers_[i], cache](const br::Tensors& in) {
      br::Tensor v_first = in.size() > 1 ? in[1] : br::Tensor{};
      br::Tensors out{own.moe(own.mix_tokens(in[0], v_first, cache))};
      if (v_first.defined()) out.push_back(v_first);
      return out;
    };
    stream = options.recompute && cache == nullptr ? br::checkpoint(layer, stream) : layer(stream);
  }
  return br::matmul(br::rms_norm(stream[0], final_gain_), head_).to(br::f32);
}

Caches Model::new_caches(std::int64_t batch, std::int64_t capacity) const {
  const std::int64_t side = size_.head_width();
  const br::Options wide{.dtype = head_.dtype() == br::f64 ? br::f64 : br::f32, .device = device()};
  Caches caches;
  for (const Layer& layer : layers_) {
    LayerCache& cache = caches.emplace_back();
    if (layer.attention) {
      cache.keyed = layer.attention->new_cache(batch, capacity);
    } else {
      cache.token = br::zeros({batch, size_.width}, head_.options());
    }
    if (layer.rwkv7) cache.heads = br::zeros({batch, size_.width / side, side, side}, wide);
  }
  return caches;
}

std::string Model::sample(const std::string& prompt, int count) const {
  const br::NoGrad no_grad;
  Caches caches = new_caches(1, std::ssize(prompt) + count);
  const br::Function draw_next = br::capture(device(), [&](const br::Tensors& bytes) {
    constexpr double kTemperature = 0.8;
    const br::Tensor scores = logits(bytes[0], {.caches = &caches}).select(1, -1) / kTemperature;
    // The best score after adding Gumbel noise is a draw from the softmax.
    const br::Tensor noise = -br::log(-br::log(br::rand(scores.shape(), {.device = device()})));
    return br::argmax(scores + noise, -1, true);
  });

  br::Tensor newest = windows_of(prompt, {0}, std::ssize(prompt));
  std::string text;
  while (std::ssize(text) < count) {
    newest = draw_next({newest});
    text += static_cast<char>(newest.item<std::uint8_t>());
  }
  return text;
}

}  // namespace lm
