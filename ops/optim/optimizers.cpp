#include <backreel/optimizers.h>

#include "core/runtime/capture.h"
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

OptimizerState::Group checked_group(const Tensors& parameters, const SGDOptions& options) {
  check_nonnegative(kSgd, "momentum", options.momentum);
  check_nonnegative(kSgd, "weight_decay", options.weight_decay);
  std::vector<std::string> averages;
  if (options.momentum > 0) averages.emplace_back("velocity");
  return {.parameters = parameters,
          .lr = options.lr,
          .options = {{"momentum", options.momentum}, {"weight_decay", options.weight_decay}},
          .average_names = averages};
}

OptimizerState::Group checked_group(const Tensors& parameters, const AdamWOptions& options) {
  check_nonnegative(kAdamW, "eps", options.eps);
  check_nonnegative(kAdamW, "weight_decay", options.weight_decay);
  check_beta("beta1", options.beta1);
  check_beta("beta2", options.beta2);
  return {.parameters = parameters,
          .lr = options.lr,
          .options = {{"beta1", options.beta1},
                      {"beta2", options.beta2},
                      {"eps", options.eps},
                      {"weight_decay", options.weight_decay}},
          .average_names = {"mean", "mean_square"}};
}

std::shared_ptr<OptimizerState> state_for(const Checks& check, const auto& groups) {
  std::vector<OptimizerState::Group> checked;
  checked.reserve(groups.size());
  for (const auto& group : groups) checked.push_back(checked_group(group.parameters, group.options));
  return std::make_shared<OptimizerState>(check, std::move(checked));
}

OptimizerState::RuleFor<SgdRule> rules_of(const std::vector<SGDOptions>& by_group) {
  return [by_group](size_t group, double lr) {
    const SGDOptions& options = by_group[group];
    return SgdRule{.lr = lr, .momentum = options.momentum, .weight_decay = options.weight_decay};
  };
}

OptimizerState::RuleFor<AdamWRule> rules_of(const std::vector<AdamWOptions>& by_group) {
  return [by_group](size_t group, double lr) {
    const AdamWOptions& options = by_group[group];
    return AdamWRule{.lr = lr,
                     .beta1 = options.beta1,
                     .beta2 = options.beta2,
                     .eps = options.eps,
                     .decay = lr * options.weight_decay};
  };
}

}  // namespace

void Optimizer::zero_grad() {
  for (auto& entry : OptimizerState::of(*this).entries()) entry.value.clear_grad();
}

double Optimizer::lr() const { return OptimizerState::of(*this).shared_lr(); }

void Optimizer::set_lr(double lr) {
  OptimizerState& state = OptimizerState::of(*this);
  refuse_setting_in_capture("set_lr");
  state.shared_lr();  // Refuses to flatten rates that differ.
  for (size_t group = 0; group < state.group_count(); ++group) state.set_lr(group, lr);
}

size_t Optimizer::group_count() const { return OptimizerState::of(*this).group_count(); }

double Optimizer::group_lr(size_t group) const { return OptimizerState::of(*this).group(group).lr; }

void Optimizer::set_group_lr(size_t group, double lr) {
  refuse_setting_in_capture("set_group_lr");
  OptimizerState::of(*this).set_lr(group, lr);
}

template <class>
SGD::SGD(const std::vector<ParameterGroup<SGDOptions>>& groups) {
  parameters_ = state_for(kSgd, groups);
  for (const auto& group : groups) options_.push_back(group.options);
}
template SGD::SGD(const std::vector<ParameterGroup<SGDOptions>>&);

SGD::SGD(const Tensors& parameters, const SGDOptions& options)
    : SGD(std::vector{ParameterGroup<SGDOptions>{parameters, options}}) {}

void SGD::step() { OptimizerState::of(*this).step(rules_of(options_)); }

Tensor SGD::clip_and_step(double max_norm) {
  return OptimizerState::of(*this).step(rules_of(options_), max_norm);
}

template <class>
AdamW::AdamW(const std::vector<ParameterGroup<AdamWOptions>>& groups) {
  parameters_ = state_for(kAdamW, groups);
  for (const auto& group : groups) options_.push_back(group.options);
}
template AdamW::AdamW(const std::vector<ParameterGroup<AdamWOptions>>&);

AdamW::AdamW(const Tensors& parameters, const AdamWOptions& options)
    : AdamW(std::vector{ParameterGroup<AdamWOptions>{parameters, options}}) {}

void AdamW::step() { OptimizerState::of(*this).step(rules_of(options_)); }

Tensor AdamW::clip_and_step(double max_norm) {
  return OptimizerState::of(*this).step(rules_of(options_), max_norm);
}

}  // namespace backreel
