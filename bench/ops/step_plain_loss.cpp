#include "bench/ops/step_plain_loss.h"

#include <backreel/backreel.h>

#include <array>
#include <limits>

namespace bench {
namespace {

br::Tensor normalize(const br::Tensor& x, const br::Tensor& gain) {
  return x / br::sqrt(br::mean(x * x, -1, true) + 1e-5) * gain;
}

br::Tensor blend_with_previous(const br::Tensor& x, const br::Tensor& mu) {
  const br::Tensor previous = br::cat({br::zeros_like(x.slice(1, 0, 1)), x.slice(1, 0, -1)}, 1);
  return (x * (1 - mu)) + (previous * mu);
}

// A softmax over each token's two best scores, and zero for the others.
br::Tensor gates_for(const br::Tensor& scores) {
  const br::Tensor experts = br::arange(scores.size(-1), {.device = scores.device()});
  const br::Extremes best = br::max(scores, -1, true);
  const br::Tensor is_best = experts == best.indices;
  const br::Tensor others = br::where(is_best, -std::numeric_limits<double>::infinity(), scores);
  const br::Tensor is_second = experts == br::argmax(others, -1, true);
  const br::Tensor gates = br::where(is_best | is_second, br::exp(scores - best.values), 0);
  return gates / br::sum(gates, -1, true);
}

// Every expert sees every token, so nothing is sorted or grouped.
br::Tensor moe(const br::Tensor& x, const br::Tensor& router, const br::Tensor& up, const br::Tensor& down) {
  const br::Tensor gates = gates_for(br::matmul(x, router));
  br::Tensor total = br::zeros_like(x);
  for (std::int64_t expert = 0; expert < up.size(0); ++expert) {
    const br::Tensor hidden = br::relu(br::matmul(x, up.select(0, expert)));
    const br::Tensor output = br::matmul(hidden * hidden, down.select(0, expert));
    total = total + (gates.slice(-1, expert, expert + 1) * output);
  }
  return total;
}

}  // namespace

double plain_loss(const br::Tensors& parameters, const Batch& batch) {
  const br::NoGrad no_grad;
  const br::DType wide = parameters[0].dtype() == br::f32 ? br::f64 : br::f32;
  auto unread = parameters.begin();
  const auto next = [&] { return (unread++)->to(wide); };

  br::Tensor x = br::embedding(batch.inputs, next());
  while (parameters.end() - unread > 2) {
    const auto [mix_gain, mu, mix] = std::array{next(), next(), next()};
    x = x + br::matmul(blend_with_previous(normalize(x, mix_gain), mu), mix);
    const auto [expert_gain, router, up, down] = std::array{next(), next(), next(), next()};
    x = x + moe(normalize(x, expert_gain), router, up, down);
  }
  const auto [final_gain, head] = std::array{next(), next()};
  const br::Tensor logits = br::matmul(normalize(x, final_gain), head).to(br::f64);
  const br::Tensor of_targets = br::gather(logits, -1, batch.targets.unsqueeze(-1));
  return br::mean(br::log(br::sum(br::exp(logits - of_targets), -1))).item<double>();
}

}  // namespace bench
