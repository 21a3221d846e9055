#include <backreel/optimizers.h>

#include "ops/optim/optimizer_params.h"
#include "ops/optim/optimizer_state.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks kSgd("SGD");
constexpr Checks kAdamW("AdamW");

void check_beta(std::string_view name, double value) {
  kAdamW.that(value >= 0 && value < 1, name, " must be in [0, 1), but is ", value);
}

}  // namespace

void Optimizer::zero_grad() {
  for (auto& entry : OptimizerState::of(*this).entries()) entry.value.clear_grad();
}

double Optimizer::lr() const { return OptimizerState::of(*this).lr(); }

void Optimizer::set_lr(double lr) { OptimizerState::of(*this).set_lr(lr); }

SGD::SGD(const Tensors& parameters, const SGDOptions& options) : options_(options) {
  check_nonnegative(kSgd, "momentum", options.momentum);
  check_nonnegative(kSgd, "weight_decay", options.weight_decay);
  std::vector<std::string> averages;
  if (options.momentum > 0) averages.emplace_back("velocity");
  const OptimizerState::NamedOptions named{{"momentum", options.momentum},
                                           {"weight_decay", options.weight_decay}};
  parameters_ = std::make_shared<OptimizerState>(kSgd, parameters, averages, options.lr, named);
}

void SGD::step() {
  OptimizerState::of(*this).step<SgdRule>([options = options_](double lr) {
    return SgdRule{.lr = lr, .momentum = options.momentum, .weight_decay = options.weight_decay};
  });
}

AdamW::AdamW(const Tensors& parameters, const AdamWOptions& options) : options_(options) {
  check_nonnegative(kAdamW, "eps", options.eps);
  check_nonnegative(kAdamW, "weight_decay", options.weight_decay);
  check_beta("beta1", options.beta1);
  check_beta("beta2", options.beta2);
  const std::vector<std::string> averages{"mean", "mean_square"};
  const OptimizerState::NamedOptions named{{"beta1", options.beta1},
                                           {"beta2", options.beta2},
                                           {"eps", options.eps},
                                           {"weight_decay", options.weight_decay}};
  parameters_ = std::make_shared<OptimizerState>(kAdamW, parameters, averages, options.lr, named);
}

void AdamW::step() {
  OptimizerState::of(*this).step<AdamWRule>([options = options_](double lr) {
    return AdamWRule{.lr = lr,
                     .beta1 = options.beta1,
                     .beta2 = options.beta2,
                     .eps = options.eps,
                     .decay = lr * options.weight_decay};
  });
}

}  // namespace backreel
