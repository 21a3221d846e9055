#pragma once

#include <backreel/optimizers.h>

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/tensor/checks.h"

namespace backreel::detail {

// Throws unless each is a leaf that appears once.
void check_parameters(const Checks& check, const Tensors& parameters);

// An optimizer's parameters, each with the state that it keeps for them. A captured step shares them.
class OptimizerState : public std::enable_shared_from_this<OptimizerState> {
 public:
  struct Entry {
    Tensor value;
    Tensor master;     // For 16-bit values. It starts stale, so the first step fills it.
    Tensors averages;  // Widened, starting at zero.
    Tensor steps;      // An i64 scalar on the same device, which alone knows whether a step was refused.
  };

  // All but the learning rate, under the names of their fields.
  using NamedOptions = std::map<std::string, double>;

  // Throws for an optimizer that was moved from.
  static OptimizerState& of(const Optimizer& optimizer);

  // All state is allocated here, so that a step does not run out of memory half-way.
  OptimizerState(const Checks& check, const Tensors& values, std::vector<std::string> average_names,
                 double lr, NamedOptions options);

  std::span<Entry> entries() { return entries_; }
  // As a checkpoint stores them.
  const std::vector<std::string>& average_names() const { return average_names_; }
  const NamedOptions& options() const { return options_; }
  double lr() const { return lr_; }

  void set_lr(double lr);

  // Updates each parameter that has a gradient. `rule_for` takes the learning rate.
  template <class Rule>
  void step(const std::function<Rule(double lr)>& rule_for);

 private:
  // One device's part of a step, ready to launch.
  template <class Rule>
  struct Pending;

  std::vector<std::vector<Entry*>> with_grads_by_device();
  template <class Rule>
  Pending<Rule> prepare(const std::vector<Entry*>& entries, const std::function<Rule(double)>& rule_for);

  Checks check_;
  std::vector<Entry> entries_;
  std::vector<std::string> average_names_;
  NamedOptions options_;
  double lr_;
};

void check_nonnegative(const Checks& check, std::string_view name, double value);

}  // namespace backreel::detail
