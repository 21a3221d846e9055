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

// The state of a leaf's earlier gradient that a graph is specialized for.
struct GradState {
  std::optional<DType> visible = {};
  bool has_f32_sum = false, has_two_terms = false;

  bool operator==(const GradState&) const = default;
};

// Adding a third or later term starts with `widen`. That is done outside, so one graph serves all such adds.
GradState state_of(const LeafGradient& grad, GradUse use) {
  if (use == GradUse::drop) return {};
  if (use == GradUse::add && grad.accumulates_in_f32()) return {.has_f32_sum = true};
  return {grad.visible.defined() ? std::optional(grad.visible.dtype()) : std::nullopt, grad.f32_sum.defined(),
          grad.has_two_terms};
}

}  // namespace

void note_grad_use(const std::shared_ptr<Record>& leaf, GradUse use) {
  if (CapturedGrads::of_this_thread != nullptr) CapturedGrads::of_this_thread->note(leaf, use);
}

void copy_to_static(const Tensor& buffer, const Tensor& tensor) {
  if (buffer.defined() && TensorImpl::of(buffer).storage != TensorImpl::of(tensor).storage) {
    copy_into(buffer, tensor);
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
  const GradState state = state_of(before, use);
  const LeafGradient statics{state.visible ? capture->reserve(leaf.shape, *state.visible) : Tensor{},
                             state.has_f32_sum ? capture->reserve(leaf.shape, f32) : Tensor{},
                             state.has_two_terms};
  leaves_[record] = {use, statics, before};
  set(*record, statics.detach());
}

void CapturedGrads::list_handles_of_leaves(Tensors& handles) const {
  for (const auto& [record, leaf] : leaves_) {
    const LeafGradient result = get(*record).detach();
    set(*record, result);
    handles.insert(handles.end(), {result.visible, result.f32_sum});
  }
}

void CapturedGrads::restore_leaves() {
  for (auto& [record, leaf] : leaves_) set(*record, std::exchange(leaf.result, get(*record)));
}

void CapturedGrads::adopt_results(Tensors& handles) {
  for (auto& [record, leaf] : leaves_) {
    leaf.result = leaf.result.detach();
    for (const Tensor& result : {leaf.result.visible, leaf.result.f32_sum}) {
      if (result.defined()) TensorImpl::of(result).storage->is_replayed = true;
    }
    handles.insert(handles.end(),
                   {leaf.statics.visible, leaf.statics.f32_sum, leaf.result.visible, leaf.result.f32_sum});
  }
}

bool CapturedGrads::match_capture() const {
  return std::ranges::all_of(leaves_, [](const auto& entry) {
    const auto& [record, leaf] = entry;
    const bool is_local_to_function = record.use_count() == 1;
    return is_local_to_function || state_of(leaf.statics, leaf.first) == state_of(get(*record), leaf.first);
  });
}

std::vector<LeafGradient> CapturedGrads::before_replay() const {
  std::vector<LeafGradient> handles;
  handles.reserve(leaves_.size());
  for (const auto& [record, leaf] : leaves_) {
    handles.push_back(leaf.result.detach());
    if (!leaf.statics.defined()) continue;
    LeafGradient earlier = get(*record);
    if (!leaf.statics.visible.defined()) earlier.widen();
    copy_to_static(leaf.statics.visible, earlier.visible);
    copy_to_static(leaf.statics.f32_sum, earlier.f32_sum);
  }
  return handles;
}

void CapturedGrads::after_replay(std::vector<LeafGradient> handles) const {
  auto handle = handles.begin();
  for (const auto& [record, leaf] : leaves_) {
    if (leaf.result.visible.defined()) mark_written(leaf.result.visible);
    set(*record, std::move(*handle++));
  }
}

}  // namespace backreel::detail
