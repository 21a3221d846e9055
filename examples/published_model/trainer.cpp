#include "trainer.h"

#include <algorithm>
#include <cmath>

namespace published {
namespace {

// The learning rate: a linear warm-up over a tenth of the steps, then a linear decay towards zero.
double rate_at(std::int64_t step, const TrainerOptions& options) {
  const auto steps = static_cast<double>(options.steps);
  const auto done = static_cast<double>(step);
  const double warm_up = std::ceil(steps / 10);
  return options.lr * std::min((done + 1) / warm_up, (steps - done) / (steps - warm_up + 1));
}

// Gains and biases do not decay.
br::AdamW optimizer_for(const Model& model) {
  std::vector<br::ParameterGroup<br::AdamWOptions>> groups{{{}, {.weight_decay = 0}},
                                                           {{}, {.weight_decay = 0.1}}};
  for (auto [name, parameter] : model.parameters()) {
    groups[parameter.dim() == 1 ? 0 : 1].parameters.push_back(parameter.set_requires_grad());
  }
  return br::AdamW(groups);
}

br::Tensor loss_on(const Model& model, const br::Tensor& windows, bool recompute) {
  return model.loss(windows.slice(1, 0, -1), windows.slice(1, 1), recompute);
}

}  // namespace

Trainer::Trainer(const Model& model, const TrainerOptions& options)
    : options_(options),
      optimizer_(optimizer_for(model)),
      state_{.parameters = model.parameters(), .optimizers = {&optimizer_}} {
  update_ = br::capture(model.device(), [this, &model](const br::Tensors& windows) {
    const br::Tensor loss = loss_on(model, windows[0], options_.recompute);
    loss.backward();
    optimizer_.clip_and_step(1);
    optimizer_.zero_grad();
    return loss.detach();
  });
}

br::Tensor Trainer::step(const br::Tensor& windows) {
  optimizer_.set_lr(rate_at(state_.step++, options_));
  return update_({windows});
}

// The optimizer refuses a gradient that is not finite, but in terms of its parameters' numbers.
double Trainer::step_and_wait(const br::Tensor& windows) try {
  return step(windows).item<double>();
} catch (const br::OutOfMemory&) {
  throw;
} catch (const br::Error& error) {
  throw br::Error("step " + std::to_string(state_.step) + " failed (" + error.what() +
                  "). If training has diverged, try a lower --lr");
}

double mean_loss(const Model& model, const br::Tensor& tokens, std::int64_t length) {
  const br::NoGrad no_grad;
  const std::int64_t targets = tokens.numel() - 1;
  double total = 0;
  for (std::int64_t start = 0; start < targets; start += length) {
    const br::Tensor window = tokens.slice(0, start, start + length + 1).unsqueeze(0);
    total += loss_on(model, window, false).item<double>() * static_cast<double>(window.numel() - 1);
  }
  return total / static_cast<double>(targets);
}

void load_trained(const std::filesystem::path& checkpoint, const Model& model) {
  const br::NoGrad no_grad;
  const br::SafetensorsFile file(checkpoint);
  for (auto [name, parameter] : model.parameters()) {
    const std::string master = "backreel/optimizer/" + name + "/master";
    br::Tensor trained = file.load(file.tensors().contains(master) ? master : name);
    const br::DType dtype = file.tensors().at(name).dtype.value_or(br::f32);
    // Training began from rounded weights. An adapter's start is no part of the model.
    if (dtype != br::f32 && !name.ends_with(".lora_a")) {
      trained = trained.to(br::f32) + (parameter - parameter.to(dtype).to(br::f32));
    }
    parameter.copy_(trained);
  }
}

}  // namespace published
