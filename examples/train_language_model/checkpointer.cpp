#include "checkpointer.h"

#include <cmath>
#include <ostream>
#include <stdexcept>
#include <utility>

namespace lm {
namespace {

// A step's loss is from before its update, so a finite loss does not vouch for the weights.
void require_finite(const br::TrainingState& state) {
  const br::NoGrad no_grad;
  for (const auto& [name, parameter] : state.parameters) {
    if (std::isfinite(br::sum(parameter * 0.0).item<double>())) continue;
    throw std::runtime_error(name + " is not finite after step " + std::to_string(state.step) +
                             ", so it was not saved: training has diverged");
  }
}

}  // namespace

Checkpointer::Checkpointer(std::string path, Recipe recipe, br::TrainingState& state,
                           std::chrono::seconds interval)
    : path_(std::move(path)), recipe_(std::move(recipe)), state_(state), interval_(interval) {}

std::vector<double> Checkpointer::load() {
  br::load_checkpoint(path_, state_);
  const br::Tensor& losses = state_.extras["losses"];
  if (!losses.defined() || losses.numel() != state_.step) {
    throw std::runtime_error("'" + path_ + "' does not hold a loss for each of its steps");
  }
  if (state_.step > recipe_.size.steps) {
    throw std::runtime_error("'" + path_ + "' is at step " + std::to_string(state_.step) +
                             ", beyond --steps " + std::to_string(recipe_.size.steps));
  }
  saved_step_ = state_.step;
  return losses.to_vector<double>();
}

void Checkpointer::save(const std::vector<double>& losses) {
  if (state_.step == saved_step_) return;
  require_finite(state_);
  state_.extras["losses"] = br::tensor(losses);
  state_.metadata = metadata_for(recipe_);
  br::save_checkpoint(path_, state_);
  saved_step_ = state_.step;
}

void Checkpointer::save_if_due(const std::vector<double>& losses, std::ostream& warnings) {
  if (std::chrono::duration_cast<std::chrono::seconds>(Clock::now() - last_try_) < interval_) return;
  try {
    save(losses);
  } catch (const br::Error& error) {
    warnings << "going on without a save: " << error.what() << '\n';
  }
  last_try_ = Clock::now();
}

}  // namespace lm
