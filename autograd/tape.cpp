#include "tape.h"

#include <algorithm>
#include <unordered_set>

#include "checks.h"

namespace backreel {
namespace detail {
namespace {

constexpr Checks check("backward");

// Deleting a record drops its inputs' records, through its edges or through tensors in its closure. Those
// join a list in place of being deleted then and there, so a long chain needs no deep stack.
void delete_iteratively(Record* record) {
  thread_local Record* pending = nullptr;
  thread_local bool draining = false;
  record->next_to_delete = pending;
  pending = record;
  if (draining) return;
  draining = true;
  while (pending != nullptr) {
    const Record* doomed = pending;
    pending = doomed->next_to_delete;
    delete doomed;
  }
  draining = false;
}

void check_gradient(const Record& record, size_t input, const Tensor& grad) {
  const Edge& edge = record.inputs[input];
  const Signature& wanted = edge.record->outputs[edge.output];
  const DType collected = grad_dtype_at(edge);
  if (grad.shape() == wanted.shape && grad.device() == wanted.device &&
      (grad.dtype() == wanted.dtype || grad.dtype() == collected)) {
    return;
  }
  check.fail(record.name, " must return a gradient like its input ", input, ", which is ", wanted,
             collected == wanted.dtype ? "" : message(" and collects ", collected), ", but returned ",
             about(grad));
}

void check_index(const Record& record, std::string_view what, size_t index, size_t count) {
  check.that(index < count, record.name, " asked for ", what, ' ', index, ", but recorded ", count);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Signature& signature) {
  return out << signature.dtype << signature.shape << ' ' << signature.device;
}

std::shared_ptr<Record> Record::make() { return {new Record, delete_iteratively}; }

void Record::check_runnable() const {
  if (leaf) return;
  check.that(!released, "an earlier backward has already run and freed the record of ", name,
             ". Call detach() on what you carry from step to step, such as a cache, or pass "
             "{.retain_tape = true} to the earlier backward");
  check.that(backward != nullptr, name,
             " has no gradient rule. Call detach() on its input to treat it as constant");
  for (const Watch& watch : watches) {
    const std::shared_ptr<Storage> storage = watch.storage.lock();
    check.that(!storage || storage->version == watch.version, name, " saved a tensor (", watch.signature,
               ") that was modified in place afterwards. Change it after backward, or change a clone()");
  }
}

Tensors Record::run(const Tensors& grads, PendingGrads& pending) const {
  check_runnable();  // An earlier backward function of this pass may have written to something.
  Tensors results = backward(BackwardContext(*this, grads, pending));
  check.that(results.size() == inputs.size(), name, " must return one gradient for each of its ",
             inputs.size(), " inputs, but returned ", results.size());
  for (size_t input = 0; input < inputs.size(); ++input) {
    if (inputs[input].record && results[input].defined()) check_gradient(*this, input, results[input]);
  }
  return results;
}

void Record::release() {
  if (leaf) return;
  released = true;
  backward = nullptr;
  saved.clear();
  watches.clear();
  inputs.clear();
}

DType grad_dtype_at(const Edge& edge) {
  return edge.record->leaf ? edge.record->leaf->grad_dtype : edge.record->outputs[edge.output].dtype;
}

std::vector<std::shared_ptr<Record>> reachable_from(const std::shared_ptr<Record>& root) {
  std::vector<std::shared_ptr<Record>> records{root};
  std::unordered_set<const Record*> seen{root.get()};
  for (size_t next = 0; next < records.size(); ++next) {
    for (const Edge& edge : records[next]->inputs) {
      if (edge.record && seen.insert(edge.record.get()).second) records.push_back(edge.record);
    }
  }
  std::ranges::stable_sort(records, std::greater{}, [](const auto& record) { return record->sequence; });
  return records;
}

}  // namespace detail

const Tensor& BackwardContext::grad(size_t output) const {
  detail::check_index(record_, "the gradient of output", output, grads_.size());
  return grads_[output];
}

const Tensor& BackwardContext::saved(size_t index) const {
  detail::check_index(record_, "saved tensor", index, record_.saved.size());
  return record_.saved[index];
}

bool BackwardContext::needs(size_t input) const {
  detail::check_index(record_, "input", input, record_.inputs.size());
  return record_.inputs[input].record != nullptr;
}

DType BackwardContext::grad_dtype(size_t input) const {
  detail::check.that(needs(input), record_.name, " asked for the gradient dtype of input ", input,
                     ", which needs no gradient");
  return detail::grad_dtype_at(record_.inputs[input]);
}

}  // namespace backreel
