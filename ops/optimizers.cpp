#include <backreel/elementwise.h>
#include <backreel/optimizers.h>
#include <backreel/reductions.h>

#include <cmath>

#include "copy.h"
#include "optimizer_kernel.h"
#include "parameters.h"
#include "span.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks kSgd("SGD");
constexpr Checks kAdamW("AdamW");

void check_beta(std::string_view name, double value) {
  kAdamW.that(value >= 0 && value < 1, name, " must be in [0, 1), but is ", value);
}

}  // namespace

void Optimizer::zero_grad() { Parameters::of(*this).clear_grads(); }

double Optimizer::lr() const { return Parameters::of(*this).lr(); }

void Optimizer::set_lr(double lr) { Parameters::of(*this).set_lr(lr); }

SGD::SGD(Tensors parameters, const SGDOptions& options) : options_(options) {
  check_rate(kSgd, "momentum", options.momentum);
  check_rate(kSgd, "weight_decay", options.weight_decay);
  std::vector<std::string> averages;
  if (options.momentum > 0) averages.emplace_back("velocity");
  const Parameters::NamedOptions named{{"momentum", options.momentum}, {"weight_decay", options.weight_decay}};
  parameters_ = std::make_shared<Parameters>(kSgd, std::move(parameters), averages, options.lr, named);
}

void SGD::step() {
  Parameters::of(*this).step<SgdRule>([options = options_](double lr, int64_t /*step*/) {
    return SgdRule{.lr = lr, .momentum = options.momentum, .weight_decay = options.weight_decay};
  });
}

AdamW::AdamW(Tensors parameters, const AdamWOptions& options) : options_(options) {
  check_rate(kAdamW, "eps", options.eps);
  check_rate(kAdamW, "weight_decay", options.weight_decay);
  check_beta("beta1", options.beta1);
  check_beta("beta2", options.beta2);
  const std::vector<std::string> averages{"mean", "mean_square"};
  const Parameters::NamedOptions named{{"beta1", options.beta1},
                                       {"beta2", options.beta2},
                                       {"eps", options.eps},
                                       {"weight_decay", options.weight_decay}};
  parameters_ = std::make_shared<Parameters>(kAdamW, std::move(parameters), averages, options.lr, named);
}

void AdamW::step() {
  Parameters::of(*this).step<AdamWRule>([options = options_](double lr, int64_t step) {
    const auto steps = static_cast<double>(step);
    return AdamWRule{.beta1 = options.beta1,
                     .beta2 = options.beta2,
                     .eps = options.eps,
                     .decay_factor = 1 - (lr * options.weight_decay),
                     .step_size = lr / (1 - std::pow(options.beta1, steps)),
                     .root_of_unbiasing = 1 / std::sqrt(1 - std::pow(options.beta2, steps))};
  });
}

Tensor clip_grad_norm(const Tensors& parameters, double max_norm) {
  constexpr Checks check("clip_grad_norm");
  const Span span(check.op());
  check_parameters(check, parameters);
  check.that(max_norm >= 0, "max_norm must be 0 or more, but is ", max_norm);

  // In f64, because clipping is wanted most when gradients are large enough to overflow their squares.
  Tensors grads;
  Tensor squares = filled({}, f64, parameters[0].device(), 0);
  for (const Tensor& parameter : parameters) {
    check.same_device("the first parameter", parameters[0], "each other", parameter);
    if (!parameter.grad().defined()) continue;
    grads.push_back(parameter.grad());
    squares = squares + sum(square(grads.back().to(f64)));
  }
  Tensor norm = sqrt(squares);
  const Tensor scale = clamp(max_norm / (norm + 1e-6), 0, 1);
  for (Tensor& grad : grads) {
    const DType wide = wide_dtype(grad.dtype());
    grad.copy_(grad.to(wide) * scale.to(wide));
  }
  return norm;
}

}  // namespace backreel
