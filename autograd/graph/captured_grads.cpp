#include "autograd/graph/captured_grads.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/runtime/capture.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"

namespace backreel::detail {
namespace {

LeafGradient get(const Record& record) {
  const std::scoped_lock lock(record.leaf->mutex);
  return record.leaf->grad;
}

void set(const Record& record, LeafGradient grad) {
  const std::scoped_lock lock(record.leaf->mutex);
  record.leaf->grad = std::move(grad);
}

// What a graph must know of an earlier gradient.
struct Form {
  std::optional<DType> shown = {};
  bool has_wide = false, has_two_terms = false;

  bool operator==(const Form&) const = default;
};

// Adding to a long sum starts by widening it. With that done outside, one graph serves all long sums.
Form form_of(const LeafGradient& grad, GradUse use) {
  if (use == GradUse::drop) return {};
  if (use == GradUse::add && grad.is_long_sum()) return {.has_wide = true};
  return {grad.shown.defined() ? std::optional(grad.shown.dtype()) : std::nullopt, grad.wide.defined(),
          grad.has_two_terms};
}

}  // namespace

void note_grad_use(const std::shared_ptr<Record>& leaf, GradUse use) {
  if (CapturedGrads::of_this_thread != nullptr) CapturedGrads::of_this_thread->note(leaf, use);
}

void fill_slot(const Tensor& slot, const Tensor& tensor) {
  if (slot.defined() && TensorImpl::of(slot).storage != TensorImpl::of(tensor).storage) {
    copy_into(slot, tensor);
  }
}

void CapturedGrads::note(const std::shared_ptr<Record>& record, GradUse use) {
  if (leaves_.contains(record)) return;
  Capture* capture = Capture::in_progress();
  if (capture == nullptr) {
    leaves_[record] = {use};
    return;
  }
  const Signature& leaf = record->outputs[0];
  Checks("capture").that(leaf.device == capture->device(), "a replay repeats only what is done on ",
                         capture->device(), ", but the function uses the gradient of ", leaf);
  const LeafGradient before = get(*record);
  const Form form = form_of(before, use);
  const LeafGradient slots{form.shown ? capture->reserve(leaf.shape, *form.shown) : Tensor{},
                           form.has_wide ? capture->reserve(leaf.shape, f32) : Tensor{}, form.has_two_terms};
  leaves_[record] = {use, slots, before};
  set(*record, slots.detach());
}

void CapturedGrads::list_handles_of_leaves(Tensors& handles) const {
  for (const auto& [record, leaf] : leaves_) {
    const LeafGradient left = get(*record).detach();
    set(*record, left);
    handles.insert(handles.end(), {left.shown, left.wide});
  }
}

void CapturedGrads::restore_leaves() {
  for (auto& [record, leaf] : leaves_) set(*record, std::exchange(leaf.left, get(*record)));
}

void CapturedGrads::adopt_left(Tensors& handles) {
  for (auto& [record, leaf] : leaves_) {
    leaf.left = leaf.left.detach();
    for (const Tensor& left : {leaf.left.shown, leaf.left.wide}) {
      if (left.defined()) TensorImpl::of(left).storage->is_replayed = true;
    }
    handles.insert(handles.end(), {leaf.slots.shown, leaf.slots.wide, leaf.left.shown, leaf.left.wide});
  }
}

bool CapturedGrads::are_as_recorded() const {
  return std::ranges::all_of(leaves_, [](const auto& entry) {
    const auto& [record, leaf] = entry;
    const bool is_the_functions_own = record.use_count() == 1;
    return is_the_functions_own || form_of(leaf.slots, leaf.first) == form_of(get(*record), leaf.first);
  });
}

std::vector<LeafGradient> CapturedGrads::before_replay() const {
  std::vector<LeafGradient> handles;
  handles.reserve(leaves_.size());
  for (const auto& [record, leaf] : leaves_) {
    handles.push_back(leaf.left.detach());
    if (!leaf.slots.defined()) continue;
    LeafGradient earlier = get(*record);
    if (!leaf.slots.shown.defined()) earlier.widen();
    fill_slot(leaf.slots.shown, earlier.shown);
    fill_slot(leaf.slots.wide, earlier.wide);
  }
  return handles;
}

void CapturedGrads::after_replay(std::vector<LeafGradient> handles) const {
  auto handle = handles.begin();
  for (const auto& [record, leaf] : leaves_) {
    if (leaf.left.shown.defined()) mark_written(leaf.left.shown);
    set(*record, std::move(*handle++));
  }
}

}  // namespace backreel::detail
