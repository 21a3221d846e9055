#include "model.h"

#include <cmath>

#include "text.h"

namespace lm {

Model::Model(const Size& size, br::DType dtype, br::Device device) {
  // A parameter must be a leaf, so its values are scaled and cast before tracking starts.
  const br::Options on_device{.device = device};
  const auto parameter = [&](const std::string& name, const br::Tensor& values) {
    return named_parameters_[name] = parameters_.emplace_back(values.to(dtype).set_requires_grad());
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
    const std::string layer = "layers." + std::to_string(i) + ".";
    layers_.push_back({.mix_gain = gain(layer + "mix_gain"),
                       .mu = parameter(layer + "mu", br::linspace(0, 1, size.width, on_device)),
                       .mix = matrix(layer + "mix", {size.width, size.width}, 0.5),
                       .expert_gain = gain(layer + "expert_gain"),
                       .router = matrix(layer + "router", {size.width, size.experts}),
                       .up = matrix(layer + "up", {size.experts, size.width, size.hidden}),
                       .down = matrix(layer + "down", {size.experts, size.hidden, size.width}, 0.5)});
  }
  final_gain_ = gain("final_gain");
  head_ = matrix("head", {size.width, kVocabulary});
}

// mu interpolates each channel between this token and the one before it, which the cache may have to supply.
br::Tensor Model::Layer::mix_tokens(const br::Tensor& x, br::Tensor* cache) const {
  const br::Tensor normed = br::rms_norm(x, mix_gain);
  if (cache == nullptr) return br::addmm(x, br::token_mix(normed, mu), mix);
  const br::Shifted shifted = br::token_shift_cached(normed, {.cache = *cache});
  *cache = shifted.cache;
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
  if (options.caches != nullptr) options.caches->resize(layers_.size());
  br::Tensor x = br::embedding(bytes, embedding_);
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    br::Tensor* cache = options.caches != nullptr ? &(*options.caches)[i] : nullptr;
    const br::Function layer = [&own = layers_[i], cache](const br::Tensors& in) {
      return own.moe(own.mix_tokens(in[0], cache));
    };
    x = options.recompute && cache == nullptr ? br::checkpoint(layer, {x}) : layer({x});
  }
  return br::matmul(br::rms_norm(x, final_gain_), head_).to(br::f32);
}

std::string Model::sample(const std::string& prompt, int count) const {
  // The state is the caches, and then the newest bytes.
  const br::MultiFunction decode = br::capture(device(), [this](const br::Tensors& state) {
    constexpr double kTemperature = 0.8;
    br::Tensors next(state.begin(), state.end() - 1);
    const br::Tensor scores = logits(state.back(), {.caches = &next}).select(1, -1) / kTemperature;
    // The best score after adding Gumbel noise is a draw from the softmax.
    const br::Tensor noise = -br::log(-br::log(br::rand(scores.shape(), {.device = device()})));
    next.push_back(br::argmax(scores + noise, -1, true));
    return next;
  });

  const br::NoGrad no_grad;
  br::Tensors state{windows_of(prompt, {0}, std::ssize(prompt))};
  std::string text;
  while (std::ssize(text) < count) {
    state = decode(state);
    text += static_cast<char>(state.back().item<std::uint8_t>());
  }
  return text;
}

}  // namespace lm
