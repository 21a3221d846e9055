#include "capture.h"

#include <backreel/autograd.h>
#include <backreel/capture.h>

#include <algorithm>
#include <list>
#include <unordered_map>

#include "captured_grads.h"
#include "checks.h"
#include "copy.h"
#include "grad_mode.h"
#include "override.h"
#include "segment.h"
#include "span.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("capture");

Tensor detached(const Tensor& tensor) { return tensor.defined() ? tensor.detach() : Tensor{}; }

// Whether `slot` can stand in for the tensor. Either may be undefined.
bool fits(const Tensor& slot, const Tensor& tensor) {
  if (!slot.defined() || !tensor.defined()) return slot.defined() == tensor.defined();
  return slot.shape() == tensor.shape() && slot.dtype() == tensor.dtype();
}

Tensor slot_for(Capture& capture, const Tensor& tensor) {
  return tensor.defined() ? capture.reserve(tensor.shape(), tensor.dtype()) : Tensor{};
}

void fill_slot(const Tensor& slot, const Tensor& tensor) {
  if (slot.defined() && TensorImpl::of(slot).storage != TensorImpl::of(tensor).storage)
    copy_into(slot, tensor);
}

// The gradients of the leaves that a function touches are further inputs and outputs of it.
class Gradients {
 public:
  void note(const std::shared_ptr<Record>& record, GradUse use, Capture& capture) {
    if (leaves_.contains(record)) return;
    check.that(record->outputs[0].device == capture.device(), "a replay repeats only what is done on ",
               capture.device(), ", but the function uses the gradient of ", record->outputs[0]);
    const Tensor before = get(*record);
    const bool is_read = use == GradUse::read;
    const Tensor slot = is_read ? slot_for(capture, before) : Tensor{};
    leaves_[record] = {.is_read = is_read, .slot = slot, .left = before};
    set(*record, detached(slot));
  }

  // Recording runs nothing, so each leaf gets back what it had.
  void end_recording() {
    for (auto& [record, leaf] : leaves_) {
      const Tensor after = detached(get(*record));
      set(*record, std::exchange(leaf.left, after));
    }
  }

  void list_handles(Tensors& handles) const {
    for (const auto& [record, leaf] : leaves_) handles.insert(handles.end(), {leaf.slot, leaf.left});
  }

  bool are_as_recorded() const {
    return std::ranges::all_of(leaves_, [](const auto& entry) {
      return !entry.second.is_read || fits(entry.second.slot, get(*entry.first));
    });
  }

  void before_replay() const {
    for (const auto& [record, leaf] : leaves_) {
      if (leaf.slot.defined()) fill_slot(leaf.slot, get(*record));
    }
  }

  void after_replay() const {
    for (const auto& [record, leaf] : leaves_) {
      if (leaf.left.defined()) mark_written(leaf.left);
      set(*record, detached(leaf.left));
    }
  }

 private:
  struct Use {
    bool is_read = false;  // Else the function drops the earlier gradient unseen.
    Tensor slot;           // For the earlier gradient, if there was one.
    Tensor left;           // What the function leaves. While recording, what it found.
  };

  static Tensor get(const Record& record) {
    const std::scoped_lock lock(record.leaf->mutex);
    return record.leaf->grad;
  }
  static void set(const Record& record, Tensor grad) {
    const std::scoped_lock lock(record.leaf->mutex);
    record.leaf->grad = std::move(grad);
  }

  std::unordered_map<std::shared_ptr<Record>, Use> leaves_;
};

constinit thread_local Gradients* recorded_gradients = nullptr;

// A function's graph for one kind of call.
class Variant {
 public:
  Variant(Device device, const MultiFunction& function, const Tensors& inputs) : capture_(device) {
    const Override noted(recorded_gradients, &gradients_);
    try {
      capture_.record([&] {
        Tensors handles;
        for (const Tensor& input : inputs)
          handles.push_back(detached(slots_.emplace_back(slot_for(capture_, input))));
        for (const Tensor& output : function(handles)) outputs_.push_back(detached(output));
      });
    } catch (...) {
      gradients_.end_recording();
      throw;
    }
    gradients_.end_recording();

    Tensors handles = slots_;
    handles.insert(handles.end(), outputs_.begin(), outputs_.end());
    gradients_.list_handles(handles);
    capture_.check_nothing_escaped(handles);
  }

  bool serves(const Tensors& inputs) const {
    return records_tape_ == is_grad_enabled() && std::ranges::equal(slots_, inputs, fits) &&
           gradients_.are_as_recorded();
  }

  Tensors replay(const Tensors& inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) fill_slot(slots_[i], inputs[i]);
    gradients_.before_replay();
    capture_.replay();
    gradients_.after_replay();
    for (size_t i = 0; i < inputs.size(); ++i) {
      const bool was_written = slots_[i].defined() && TensorImpl::of(slots_[i]).storage->version > 0;
      if (was_written) inputs[i].detach().copy_(slots_[i]);
    }
    // The next replay overwrites the graph's own.
    Tensors results;
    for (const Tensor& output : outputs_) results.push_back(output.defined() ? copy_of(output) : Tensor{});
    return results;
  }

 private:
  Capture capture_;
  bool records_tape_ = is_grad_enabled();
  Tensors slots_, outputs_;
  Gradients gradients_;
};

class CapturedFunction {
 public:
  CapturedFunction(Device device, MultiFunction function) : device_(device), function_(std::move(function)) {}

  Tensors call(const Tensors& inputs) {
    // An outer capture or a checkpoint must see each op.
    if (Capture::in_progress() != nullptr || is_inside_segment()) return function_(inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      check.that(!is_tracked(inputs[i]), "inputs are copied, so no gradient would reach input ", i, " (",
                 about(inputs[i]), "). Let the function close over a parameter, or pass detach()");
    }
    Variant& variant = variant_for(inputs);
    const Span span("replay");
    return variant.replay(inputs);
  }

 private:
  // Each holds memory for all that its function makes.
  static constexpr size_t kMostVariants = 8;

  Variant& variant_for(const Tensors& inputs) {
    const auto found =
        std::ranges::find_if(variants_, [&](const Variant& known) { return known.serves(inputs); });
    if (found != variants_.end()) {
      variants_.splice(variants_.begin(), variants_, found);
      return *found;
    }
    const Span span("capture");
    if (variants_.size() == kMostVariants) variants_.pop_back();
    return variants_.emplace_front(device_, function_, inputs);
  }

  Device device_;
  MultiFunction function_;
  std::list<Variant> variants_;  // The last used comes first.
};

}  // namespace

void detail::note_grad_use(const std::shared_ptr<Record>& leaf, GradUse use) {
  if (Capture* capture = Capture::in_progress()) recorded_gradients->note(leaf, use, *capture);
}

MultiFunction capture(Device device, MultiFunction function) {
  check.that(function != nullptr, "the function is empty");
  if (device.is_cpu()) return function;
  return [captured = std::make_shared<CapturedFunction>(device, std::move(function))](const Tensors& inputs) {
    return captured->call(inputs);
  };
}

Function capture(Device device, Function function) {
  check.that(function != nullptr, "the function is empty");
  if (device.is_cpu()) return function;
  MultiFunction listed = [function = std::move(function)](const Tensors& inputs) {
    return Tensors{function(inputs)};
  };
  return
      [captured = capture(device, std::move(listed))](const Tensors& inputs) { return captured(inputs)[0]; };
}

}  // namespace backreel
