// Trains a mixture of SwiGLU experts twice from one seed, without and with a load-balancing loss.
#include <backreel/backreel.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iostream>

namespace br = backreel;

namespace {

constexpr std::int64_t kTokens = 256;
constexpr std::int64_t kWidth = 16;
constexpr std::int64_t kHidden = 32;
constexpr std::int64_t kExperts = 8;
constexpr std::int64_t kChoices = 2;
constexpr int kSteps = 300;
constexpr double kBalanceWeight = 0.05;
constexpr double kZLossWeight = 1e-3;

// The last two axes are [out, in].
br::Tensor weight(const br::Shape& shape, br::Device device) {
  const br::Tensor values = br::randn(shape, {.device = device});
  return (values / std::sqrt(values.size(-1))).set_requires_grad();
}

struct Output {
  br::Tensor y, experts, balance_loss, z_loss;
};

struct GatedMoe {
  explicit GatedMoe(br::Device device)
      : router(weight({kExperts, kWidth}, device)),
        gate_up(weight({kExperts, 2 * kHidden, kWidth}, device)),
        down(weight({kExperts, kWidth, kHidden}, device)) {}

  Output operator()(const br::Tensor& x) const {
    const br::Tensor logits = br::linear(x, router);
    const br::Route chosen = br::route(logits, kChoices);
    return {.y = br::moe(x, chosen.experts, chosen.weights, gate_up, down),
            .experts = chosen.experts,
            .balance_loss = br::load_balancing_loss(logits, chosen.experts),
            .z_loss = br::mean(br::square(br::logsumexp(logits, -1)))};
  }

  br::Tensor router, gate_up, down;
};

struct Result {
  double first_loss, last_loss, min_load, max_load;
};

Result train(double balance_weight, br::Device device) {
  br::manual_seed(0);
  const GatedMoe model(device);
  const br::Tensor teacher = weight({kWidth, kWidth}, device).detach();
  // The shared offset makes every token favour the same experts, as real activations do.
  const auto draw = [&](std::int64_t count) { return br::randn({count, kWidth}, {.device = device}) + 1; };
  const auto loss_of = [&](const br::Tensor& x, const Output& out) {
    return br::mse_loss(out.y, br::tanh(br::linear(x, teacher)));
  };
  const br::Tensor held_out = draw(16 * kTokens);
  const auto first_loss = loss_of(held_out, model(held_out)).item<double>();

  br::AdamW optimizer({model.router, model.gate_up, model.down}, {.lr = 1e-2});
  for (int step = 0; step < kSteps; ++step) {
    const br::Tensor x = draw(kTokens);
    const Output out = model(x);
    optimizer.zero_grad();
    (loss_of(x, out) + balance_weight * out.balance_loss + kZLossWeight * out.z_loss).backward();
    optimizer.step();
  }

  const Output out = model(held_out);
  const auto last_loss = loss_of(held_out, out).item<double>();
  const br::Tensor loads =
      br::bincount(out.experts.reshape({-1}), kExperts).to(br::f32) / out.experts.numel();
  std::cout << "balance weight " << balance_weight << ": loss " << first_loss << " -> " << last_loss
            << "\nloads " << loads << '\n';
  return {first_loss, last_loss, br::min(loads).item<double>(), br::max(loads).item<double>()};
}

}  // namespace

int main() {
  const br::Device device = br::Device::best();
  const Result plain = train(0, device);
  const Result balanced = train(kBalanceWeight, device);
  const bool learned = std::max(plain.last_loss, balanced.last_loss) < plain.first_loss / 10;
  const bool evened = balanced.max_load < 2 * balanced.min_load && plain.max_load > 4 * plain.min_load;
  if (!learned) std::cerr << "the loss did not fall to a tenth\n";
  if (!evened) std::cerr << "the balancing loss did not even out the loads\n";
  return learned && evened ? 0 : 1;
}
