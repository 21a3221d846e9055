#pragma once

#include <backreel/optimizers.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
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
    size_t group = 0;
    Tensor master;     // For 16-bit values. It starts stale, so the first step fills it.
    Tensors averages;  // Widened, starting at zero.
    Tensor steps;      // An i64 scalar on the same device, which alone knows whether a step was refused.
  };

  struct Group {
    Tensors parameters;
    double lr;
    std::map<std::string, double> options;   // The others, under the names of their fields.
    std::vector<std::string> average_names;  // As a checkpoint stores them.
  };

  // Takes a group's number and its current learning rate.
  template <class Rule>
  using RuleFor = std::function<Rule(size_t group, double lr)>;

  // Throws for an optimizer that was moved from.
  static OptimizerState& of(const Optimizer& optimizer);

  // All state is allocated here, so that a step does not run out of memory half-way.
  OptimizerState(const Checks& check, std::vector<Group> groups);

  std::span<Entry> entries() { return entries_; }
  size_t group_count() const { return groups_.size(); }
  const Group& group(size_t index) const;

  // Throws unless all the parameters have one rate.
  double shared_lr() const;
  void set_lr(size_t index, double lr);

  // Updates each parameter that has a gradient. Given `max_norm`, it clips, and returns the norm.
  template <class Rule>
  Tensor step(const RuleFor<Rule>& rule_for, std::optional<double> max_norm = {});

 private:
  // One device's part of a step, ready to launch.
  template <class Rule>
  struct Pending;

  void add_entry(const Tensor& value, size_t group);
  void check_group(size_t index) const;
  std::vector<std::vector<Entry*>> with_grads_by_device();
  template <class Rule>
  Pending<Rule> prepare(const std::vector<Entry*>& entries, const RuleFor<Rule>& rule_for);

  Checks check_;
  std::vector<Group> groups_;
  std::vector<Entry> entries_;
};

void check_nonnegative(const Checks& check, std::string_view name, double value);

}  // namespace backreel::detail
