#include "model.h"

#include <cmath>

#include "text.h"

namespace lm {

Model::Model(const Size& size, br::DType dtype, br::Device device) {
  // A parameter must be a leaf, so its values are scaled and cast before tracking starts.
  const br::Options on_device{.device = device};
  const auto parameter = [&](const br::Tensor& values) {
    return parameters_.emplace_back(values.to(dtype).set_requires_grad());
  };
  const auto gain = [&] { return parameter(br::ones({size.width}, on_device)); };
  const auto matrix = [&](const br::Shape& shape, double scale = 1) {
    const auto fan_in = static_cast<double>(shape[shape.size() - 2]);
    return parameter(br::randn(shape, on_device) * (scale / std::sqrt(fan_in)));
  };

  embedding_ = parameter(br::randn({kVocabulary, size.width}, on_device));
  for (std::int64_t i = 0; i < size.layers; ++i) {
    layers_.push_back({.mix_gain = gain(),
                       .mu = parameter(br::linspace(0, 1, size.width, on_device)),
                       .mix = matrix({size.width, size.width}, 0.5),
                       .expert_gain = gain(),
                       .router = matrix({size.width, size.experts}),
                       .up = matrix({size.experts, size.width, size.hidden}),
                       .down = matrix({size.experts, size.hidden, size.width}, 0.5)});
  }
  final_gain_ = gain();
  head_ = matrix({size.width, kVocabulary});
}

// token_shift is the previous token minus this one, so mu slides each channel between the two.
br::Tensor Model::Layer::mix_tokens(const br::Tensor& x, br::Tensor* cache) const {
  const br::Tensor normed = br::rms_norm(x, mix_gain);
  br::Tensor step_back;
  if (cache == nullptr) {
    step_back = br::token_shift(normed);
  } else {
    const br::Shifted shifted = br::token_shift_cached(normed, {.cache = *cache});
    step_back = shifted.y;
    *cache = shifted.cache;
  }
  return br::matmul(normed + mu * step_back, mix);
}

// Routing sorts the tokens by expert, so that one gmm serves all the experts. The counts stay on the device.
br::Tensor Model::Layer::consult_experts(const br::Tensor& x) const {
  const br::Tensor tokens = br::rms_norm(x, expert_gain).reshape({-1, x.size(-1)});
  const br::TopK chosen = br::topk(br::matmul(tokens, router), 2);
  const br::Routing routing(chosen.indices, router.size(1));

  const br::Tensor hidden = br::gmm(routing.dispatch(tokens), up, routing.batch_sizes());
  const br::Tensor answers = br::gmm(br::square(br::relu(hidden)), down, routing.batch_sizes());
  return routing.combine(answers, br::softmax(chosen.values, -1)).reshape(x.shape());
}

br::Tensor Model::logits(const br::Tensor& bytes, Caches* caches) const {
  if (caches != nullptr) caches->resize(layers_.size());
  br::Tensor x = br::embedding(bytes, embedding_);
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    x = x + layers_[i].mix_tokens(x, caches != nullptr ? &(*caches)[i] : nullptr);
    x = x + layers_[i].consult_experts(x);
  }
  return br::matmul(br::rms_norm(x, final_gain_), head_).to(br::f32);
}

std::string Model::sample(const std::string& prompt, int count) const {
  constexpr double kTemperature = 0.8;
  const br::NoGrad no_grad;
  Caches caches;
  br::Tensor bytes = windows_of(prompt, {0}, std::ssize(prompt));
  std::string text;
  while (std::ssize(text) < count) {
    const br::Tensor scores = logits(bytes, &caches).slice(1, -1, bytes.size(1)) / kTemperature;
    // The best score after adding Gumbel noise is a draw from the softmax.
    const br::Tensor noise = -br::log(-br::log(br::rand(scores.shape(), {.device = scores.device()})));
    bytes = br::argmax(scores + noise, -1);
    text += static_cast<char>(bytes.item<std::uint8_t>());
  }
  return text;
}

}  // namespace lm
