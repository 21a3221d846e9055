#include "parameters.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <unordered_map>

#include "backends.h"
#include "capture.h"
#include "copy.h"
#include "optimizer_kernel.h"
#include "span.h"
#include "tensor_impl.h"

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

void check_rate(const Checks& check, std::string_view name, double value) {
  check.that(std::isfinite(value) && value >= 0, name, " must be finite and 0 or more, but is ", value);
}

Parameters& Parameters::of(const Optimizer& optimizer) {
  Checks("Optimizer").that(optimizer.parameters_ != nullptr, "this one has been moved from");
  return *optimizer.parameters_;
}

Parameters::Parameters(const Checks& check, Tensors values, std::vector<std::string> average_names, double lr,
                       NamedOptions options)
    : check_(check), average_names_(std::move(average_names)), options_(std::move(options)), lr_(lr) {
  const Span span(check.op());
  check_rate(check, "lr", lr);
  check_parameters(check, values);
  for (Tensor& value : values) {
    check.that(value.requires_grad(), "parameter ", entries_.size(), " (", about(value),
               ") is not tracked. Call set_requires_grad() on it, or leave it out");
    check.that(!repeats_elements(value), "parameter ", entries_.size(), " (", about(value),
               ") is an expanded view, whose elements repeat. Use a clone()");
    const DType wide = wide_dtype(value.dtype());
    const auto zeros = [&] { return filled(value.shape(), wide, value.device(), 0); };
    Entry entry;
    if (wide != value.dtype()) entry.master = zeros();
    for (size_t i = 0; i < average_names_.size(); ++i) entry.averages.push_back(zeros());
    entry.value = std::move(value);
    entries_.push_back(std::move(entry));
  }
}

void Parameters::clear_grads() {
  for (Entry& entry : entries_) entry.value.clear_grad();
}

void Parameters::set_lr(double lr) {
  check_rate(check_, "lr", lr);
  refuse_setting_in_capture("set_lr");
  lr_ = lr;
}

std::vector<std::vector<Parameters::Entry*>> Parameters::with_grads_by_device() {
  std::vector<std::vector<Entry*>> groups;
  for (Entry& entry : entries_) {
    if (!entry.value.grad().defined()) continue;
    const auto device_of = [](const std::vector<Entry*>& group) { return group.front()->value.device(); };
    const auto found = std::ranges::find(groups, entry.value.device(), device_of);
    (found != groups.end() ? *found : groups.emplace_back()).push_back(&entry);
  }
  return groups;
}

// All that can fail comes before the first write, on any device, so a step that throws has changed nothing.
template <class Rule>
void Parameters::step(const std::function<Rule(double, int64_t)>& rule_for) {
  const Span span(check_.op());
  std::vector<int64_t> steps_before(entries_.size());
  std::ranges::transform(entries_, steps_before.begin(), &Entry::steps);
  std::vector<Pending> pending;
  try {
    for (const auto& entries : with_grads_by_device()) pending.push_back(prepare(entries, rule_for));
    for (const Pending& one : pending) {
      for (const Entry* entry : one.entries) mark_written(entry->value);
    }
  } catch (...) {
    for (size_t i = 0; i < entries_.size(); ++i) entries_[i].steps = steps_before[i];
    throw;
  }
  for (const auto& [entries, weights, table, pieces] : pending) {
    const auto* updates = static_cast<const Update<Rule>*>(table.raw_data());
    launch(table.device(), UpdateKernel<Rule>{updates, std::ssize(entries), pieces});
    for (size_t i = 0; i < entries.size(); ++i) {
      if (!entries[i]->value.is_contiguous()) copy_into(entries[i]->value, weights[i]);
    }
  }
}

template <class Rule>
Parameters::Pending Parameters::prepare(const std::vector<Entry*>& entries,
                                        const std::function<Rule(double, int64_t)>& rule_for) {
  std::vector<Update<Rule>> updates;
  Tensors weights;
  int64_t pieces = 0;
  for (const Entry* entry : entries) {
    const Tensor& dense_value = weights.emplace_back(dense(entry->value));
    const Tensor grad = entry->value.grad();
    Update<Rule> update{.dtype = dense_value.dtype(),
                        .grad_dtype = grad.dtype(),
                        .elements = dense_value.numel(),
                        .first_piece = pieces,
                        .parameter = dense_value.raw_data(),
                        .grad = grad.raw_data(),
                        .master = static_cast<float*>(data_or_null(entry->master)),
                        .averages = {},
                        .rule = {}};
    std::ranges::transform(entry->averages, update.averages.begin(), &Tensor::raw_data);
    updates.push_back(update);
    pieces += divide_up(update.elements, UpdateKernel<Rule>::kPiece);
  }

  // The host works out each step's rules, in a replay too, so the two have the same bits.
  const size_t bytes = updates.size() * sizeof(Update<Rule>);
  const auto take_step = [self = shared_from_this(), entries, rule_for, updates, bytes](void* table) mutable {
    for (size_t i = 0; i < updates.size(); ++i) updates[i].rule = rule_for(self->lr_, ++entries[i]->steps);
    std::memcpy(table, updates.data(), bytes);
  };
  Tensor table = values_from_host(weights.front().device(), bytes, take_step);
  return {entries, std::move(weights), std::move(table), pieces};
}

template void Parameters::step(const std::function<SgdRule(double, int64_t)>&);
template void Parameters::step(const std::function<AdamWRule(double, int64_t)>&);

}  // namespace backreel::detail
