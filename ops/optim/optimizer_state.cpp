#include "ops/optim/optimizer_state.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <unordered_map>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/runtime/capture.h"
#include "core/tensor/copy.h"
#include "core/tensor/overlap.h"
#include "core/tensor/tensor_impl.h"
#include "ops/optim/clipping.h"
#include "ops/optim/optimizer_params.h"

namespace backreel::detail {

void check_parameters(const Checks& check, const Tensors& parameters) {
  check.that(!parameters.empty(), "there must be a parameter, but the list is empty");
  std::unordered_map<const TensorImpl*, size_t> positions;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& parameter = parameters[i];
    check.that(parameter.defined(), "parameter ", i, " is undefined");
    check.that(
        parameter.is_leaf(), "parameter ", i, " (", about(parameter),
        ") is the result of an op, not a leaf, so it would get no gradient. Scale or move it first, then "
        "call detach().set_requires_grad()");
    const auto [first, is_new] = positions.emplace(&TensorImpl::of(parameter), i);
    check.that(is_new, "parameter ", i, " (", about(parameter), ") repeats parameter ", first->second,
               ". List a shared parameter once");
  }
}

void check_nonnegative(const Checks& check, std::string_view name, double value) {
  check.that(std::isfinite(value) && value >= 0, name, " must be finite and 0 or more, but is ", value);
}

OptimizerState& OptimizerState::of(const Optimizer& optimizer) {
  Checks("Optimizer").that(optimizer.parameters_ != nullptr, "this one has been moved from");
  return *optimizer.parameters_;
}

OptimizerState::OptimizerState(const Checks& check, std::vector<Group> groups)
    : check_(check), groups_(std::move(groups)) {
  const Span span(check.op());
  Tensors values;
  for (const Group& group : groups_) {
    check_nonnegative(check, "lr", group.lr);
    values.insert(values.end(), group.parameters.begin(), group.parameters.end());
  }
  check_parameters(check, values);
  for (size_t group = 0; group < groups_.size(); ++group) {
    for (const Tensor& value : groups_[group].parameters) add_entry(value, group);
  }
  if (const auto shared = find_shared_elements(values)) {
    const auto [first, second] = *shared;
    check.fail("parameter ", second, " (", about(values[second]), ") shares memory with parameter ", first,
               ", which would be updated twice. List one leaf, and take views of it in the model");
  }
}

void OptimizerState::add_entry(const Tensor& value, size_t group) {
  check_.that(value.requires_grad(), "parameter ", entries_.size(), " (", about(value),
              ") is not tracked. Call set_requires_grad() on it, or leave it out");
  check_.that(!repeats_elements(value), "parameter ", entries_.size(), " (", about(value),
              ") is an expanded view, whose elements repeat. Use a clone()");
  const DType wide = wide_dtype(value.dtype());
  const auto zeros = [&] { return filled(value.shape(), wide, value.device(), 0); };
  Entry entry;
  if (wide != value.dtype()) entry.master = zeros();
  for (size_t i = 0; i < groups_[group].average_names.size(); ++i) entry.averages.push_back(zeros());
  entry.steps = filled({}, i64, value.device(), 0);
  entry.value = value;
  entry.group = group;
  entries_.push_back(std::move(entry));
}

void OptimizerState::check_group(size_t index) const {
  check_.that(index < groups_.size(), "the group must be from 0 to ", groups_.size() - 1, ", but is ", index);
}

const OptimizerState::Group& OptimizerState::group(size_t index) const {
  check_group(index);
  return groups_[index];
}

// An empty group does not count: a checkpoint has nowhere to keep its rate.
double OptimizerState::shared_lr() const {
  const size_t first = entries_.front().group;
  for (size_t i = first; i < groups_.size(); ++i) {
    check_.that(groups_[i].parameters.empty() || groups_[i].lr == groups_[first].lr,
                "there is no one learning rate, since group ", first, " has ", groups_[first].lr,
                " and group ", i, " has ", groups_[i].lr, ". Use group_lr and set_group_lr");
  }
  return groups_[first].lr;
}

void OptimizerState::set_lr(size_t index, double lr) {
  check_group(index);
  check_nonnegative(check_, "lr", lr);
  groups_[index].lr = lr;
}

std::vector<std::vector<OptimizerState::Entry*>> OptimizerState::with_grads_by_device() {
  std::vector<std::vector<Entry*>> lists;
  for (Entry& entry : entries_) {
    if (!entry.value.grad().defined()) continue;
    const auto device_of = [](const std::vector<Entry*>& list) { return list.front()->value.device(); };
    const auto found = std::ranges::find(lists, entry.value.device(), device_of);
    (found != lists.end() ? *found : lists.emplace_back()).push_back(&entry);
  }
  return lists;
}

template <class Rule>
struct OptimizerState::Pending {
  std::vector<Entry*> entries;
  Tensors weights;  // Their values, or dense copies of them.
  Tensor table;     // A Verdict, and then an Update for each entry.
  int64_t chunks;

  Verdict* verdict() const { return static_cast<Verdict*>(table.raw_data()); }
  TensorList<Update<Rule>> updates() const {
    return {reinterpret_cast<Update<Rule>*>(verdict() + 1), std::ssize(entries), chunks};
  }
};

// All that can fail comes before the first write, on any device, so a step that throws has changed nothing.
template <class Rule>
Tensor OptimizerState::step(const RuleFor<Rule>& rule_for, std::optional<double> max_norm) {
  const Span span(check_.op());
  const auto fault_sink = [this](Device device) {
    return FaultSink{
        runtime(device).fault_slot(), check_.op(),
        "the gradient of parameter {} is infinite, NaN or so large that it would overflow, so the "
        "step changed nothing"};
  };
  std::vector<Pending<Rule>> pending;
  for (const auto& entries : with_grads_by_device()) pending.push_back(prepare(entries, rule_for));
  std::optional<MeasuredGradients> measured;
  if (max_norm) {
    Tensors parameters;
    for (const Entry& entry : entries_) parameters.push_back(entry.value);
    measured.emplace(check_, parameters, *max_norm);
  }
  const Clipping clipping = measured ? measured->clipping : Clipping{};
  for (const Pending<Rule>& one : pending) {
    const Device device = one.table.device();
    launch(device, CheckUpdatesParams<Rule>{one.updates(), one.verdict(), clipping});
    // A single GPU skips the update and reports the fault itself, but one device cannot stop another.
    if (device.is_cuda() && pending.size() == 1) break;
    const Tensor on_host = dense(narrow(one.table, 0, 0, sizeof(Verdict)), u8, Device::cpu());
    const BadGradIndex first_bad_grad = static_cast<const Verdict*>(on_host.raw_data())->first_bad_grad;
    if (first_bad_grad != kNoBadGrad) fault_sink(device).raise(static_cast<int64_t>(first_bad_grad));
  }
  for (const Pending<Rule>& one : pending) {
    for (const Entry* entry : one.entries) mark_written(entry->value);
  }
  for (const Pending<Rule>& one : pending) {
    const Device device = one.table.device();
    launch(device, UpdateParams<Rule>{one.updates(), one.verdict(), fault_sink(device)});
    for (size_t i = 0; i < one.entries.size(); ++i) {
      if (!one.entries[i]->value.is_contiguous()) copy_into(one.entries[i]->value, one.weights[i]);
    }
  }
  return measured ? measured->norm : Tensor{};
}

template <class Rule>
OptimizerState::Pending<Rule> OptimizerState::prepare(const std::vector<Entry*>& entries,
                                                      const RuleFor<Rule>& rule_for) {
  std::vector<Update<Rule>> updates;
  Tensors weights;
  int64_t chunks = 0;
  for (const Entry* entry : entries) {
    const Tensor& dense_value = weights.emplace_back(dense(entry->value));
    const Tensor grad = entry->value.grad();
    Update<Rule> update{.dtype = dense_value.dtype(),
                        .grad_dtype = grad.dtype(),
                        .elements = dense_value.numel(),
                        .first_chunk = chunks,
                        .position = entry - entries_.data(),
                        .steps = entry->steps.data<int64_t>(),
                        .parameter = dense_value.raw_data(),
                        .grad = grad.raw_data(),
                        .master = static_cast<float*>(data_or_null(entry->master)),
                        .averages = {},
                        .rule = {}};
    std::ranges::transform(entry->averages, update.averages.begin(), &Tensor::raw_data);
    updates.push_back(update);
    chunks += chunks_for(update.elements);
  }

  // Each replay of a captured step calls this again, and so picks up the current learning rates.
  const size_t bytes = updates.size() * sizeof(Update<Rule>);
  const auto fill_table = [self = shared_from_this(), rule_for, updates, bytes](void* table) mutable {
    for (Update<Rule>& update : updates) {
      const size_t group = self->entries_[update.position].group;
      update.rule = rule_for(group, self->groups_[group].lr);
    }
    const Verdict initial;
    std::memcpy(table, &initial, sizeof(Verdict));
    std::memcpy(static_cast<std::byte*>(table) + sizeof(Verdict), updates.data(), bytes);
  };
  Tensor table = values_from_host(weights.front().device(), sizeof(Verdict) + bytes, fill_table);
  return {entries, std::move(weights), std::move(table), chunks};
}

template Tensor OptimizerState::step(const RuleFor<SgdRule>&, std::optional<double>);
template Tensor OptimizerState::step(const RuleFor<AdamWRule>&, std::optional<double>);

}  // namespace backreel::detail
