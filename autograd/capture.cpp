#include "capture.h"

#include <backreel/autograd.h>
#include <backreel/capture.h>

#include <algorithm>
#include <list>
#include <map>
#include <optional>
#include <unordered_map>

#include "captured_grads.h"
#include "checks.h"
#include "copy.h"
#include "grad_mode.h"
#include "in_place.h"
#include "override.h"
#include "segment.h"
#include "span.h"
#include "storage_observer.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("capture");

// Whether `slot` can stand in for the tensor. Either may be undefined.
bool fits(const Tensor& slot, const Tensor& tensor) {
  if (!slot.defined() || !tensor.defined()) return slot.defined() == tensor.defined();
  return slot.shape() == tensor.shape() && slot.dtype() == tensor.dtype();
}

Tensor slot_for(Capture& capture, const Tensor& tensor) {
  return tensor.defined() ? capture.reserve(tensor.shape(), tensor.dtype()) : Tensor{};
}

void fill_slot(const Tensor& slot, const Tensor& tensor) {
  if (slot.defined() && TensorImpl::of(slot).storage != TensorImpl::of(tensor).storage) {
    copy_into(slot, tensor);
  }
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
    set(*record, slot.detach());
  }

  // Recording runs nothing, so each leaf gets back what it had. This follows a failure too, and so must not
  // allocate.
  void restore_leaves() {
    for (auto& [record, leaf] : leaves_) set(*record, std::exchange(leaf.left, get(*record)));
  }

  // Takes over the gradients that the function left, with handles that nobody else holds.
  void adopt_left() {
    for (auto& [record, leaf] : leaves_) {
      leaf.left = leaf.left.detach();
      if (leaf.left.defined()) TensorImpl::of(leaf.left).storage->is_replayed = true;
    }
  }

  void list_handles(Tensors& handles) const {
    for (const auto& [record, leaf] : leaves_) handles.insert(handles.end(), {leaf.slot, leaf.left});
  }

  bool are_as_recorded() const {
    return std::ranges::all_of(leaves_, [](const auto& entry) {
      const auto& [record, leaf] = entry;
      const bool is_the_functions_own = record.use_count() == 1;
      return !leaf.is_read || is_the_functions_own || fits(leaf.slot, get(*record));
    });
  }

  void before_replay() const {
    for (const auto& [record, leaf] : leaves_) {
      if (leaf.slot.defined()) fill_slot(leaf.slot, get(*record));
    }
  }

  // New handles on what a replay leaves, for `after_replay` to give away.
  Tensors handles_on_left() const {
    Tensors handles;
    handles.reserve(leaves_.size());
    for (const auto& [record, leaf] : leaves_) handles.push_back(leaf.left.detach());
    return handles;
  }

  void after_replay(Tensors handles) const {
    auto handle = handles.begin();
    for (const auto& [record, leaf] : leaves_) {
      if (leaf.left.defined()) mark_written(leaf.left);
      set(*record, std::move(*handle++));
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

// Freezing a parameter, or changing its gradient's dtype, changes which kernels a function launches.
class Tracking {
 public:
  class Observer final : public StorageObserver {
   public:
    explicit Observer(Tracking& tracking) : tracking_(tracking) {}
    Observer(const Observer&) = delete;
    Observer& operator=(const Observer&) = delete;
    ~Observer() {
      std::erase_if(tracking_.states_, [](const auto& entry) { return entry.first.expired(); });
    }

    void asked_if_tracked(const Tensor& tensor) override {
      tracking_.states_.try_emplace(TensorImpl::weak_handle(tensor), state_of(TensorImpl::of(tensor)));
    }

   private:
    Tracking& tracking_;
  };

  bool is_as_recorded() const {
    return std::ranges::all_of(states_, [](const auto& entry) {
      const std::shared_ptr<TensorImpl> tensor = entry.first.lock();
      return tensor == nullptr || state_of(*tensor) == entry.second;
    });
  }

 private:
  // The dtype of its gradient, if it is tracked.
  using State = std::optional<DType>;

  static State state_of(const TensorImpl& tensor) {
    return tensor.requires_grad ? State(grad_dtype_at(tensor.source)) : std::nullopt;
  }

  std::map<std::weak_ptr<TensorImpl>, State, std::owner_less<>> states_;
};

// A function's graph for one kind of call.
class Variant {
 public:
  Variant(Device device, const MultiFunction& function, const Tensors& inputs) : capture_(device) {
    const Override noted(recorded_gradients, &gradients_);
    try {
      capture_.record([&] {
        const Tracking::Observer observer(tracking_);
        Tensors handles;
        for (const Tensor& input : inputs) {
          handles.push_back(slots_.emplace_back(slot_for(capture_, input)).detach());
        }
        for (const Tensor& output : function(handles)) outputs_.push_back(output.detach());
      });
    } catch (...) {
      gradients_.restore_leaves();
      throw;
    }
    gradients_.restore_leaves();
    gradients_.adopt_left();

    Tensors handles = slots_;
    handles.insert(handles.end(), outputs_.begin(), outputs_.end());
    gradients_.list_handles(handles);
    capture_.check_nothing_escaped(handles);
  }

  bool serves(const Tensors& inputs) const {
    return records_tape_ == is_grad_enabled() && std::ranges::equal(slots_, inputs, fits) &&
           gradients_.are_as_recorded() && tracking_.is_as_recorded();
  }

  Tensors replay(const Tensors& inputs) {
    const Span span("replay");
    check_copies_will_do(inputs);
    // Allocating comes first, so that a call which runs out of memory has not taken its step.
    Tensors grads = gradients_.handles_on_left();
    Tensors results;
    for (const Tensor& output : outputs_) {
      results.push_back(output.defined() ? allocate_like(output, output.shape()) : Tensor{});
    }
    for (size_t i = 0; i < inputs.size(); ++i) fill_slot(slots_[i], inputs[i]);
    gradients_.before_replay();
    capture_.replay();
    gradients_.after_replay(std::move(grads));
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (writes_input(i)) Tensor(inputs[i]).copy_(slots_[i]);
    }
    // The next replay overwrites the graph's own.
    for (size_t i = 0; i < results.size(); ++i) fill_slot(results[i], outputs_[i]);
    return results;
  }

 private:
  bool writes_input(size_t i) const {
    return slots_[i].defined() && TensorImpl::of(slots_[i]).storage->version > 0;
  }

  // A write would not show in the copy of another view of the same elements.
  void check_copies_will_do(const Tensors& inputs) const {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i].defined()) continue;
      if (writes_input(i)) check_writable(check, inputs[i]);
      bool clashes = writes_input(i) ? capture_.uses(inputs[i]) : capture_.writes(inputs[i]);
      for (size_t other = 0; other < inputs.size() && writes_input(i); ++other) {
        clashes = clashes || (other != i && may_overlap(inputs[i], inputs[other]));
      }
      check.that(
          !clashes, "inputs are copied, but input ", i, " (", about(inputs[i]),
          ") overlaps another tensor that the function uses, and one of them is written to. Pass a clone()");
    }
  }

  Capture capture_;
  bool records_tape_ = is_grad_enabled();
  Tensors slots_, outputs_;
  Gradients gradients_;
  Tracking tracking_;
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
    const auto found =
        std::ranges::find_if(variants_, [&](const Variant& known) { return known.serves(inputs); });
    if (found == variants_.end()) return record_and_replay(inputs);
    variants_.splice(variants_.begin(), variants_, found);
    return found->replay(inputs);
  }

 private:
  // Each holds memory for all that its function makes.
  static constexpr size_t kMostVariants = 8;

  // The graph is kept only once it has run, so a call that fails gives its memory back.
  Tensors record_and_replay(const Tensors& inputs) {
    std::list<Variant> recorded;
    {
      const Span span("capture");
      if (variants_.size() == kMostVariants) variants_.pop_back();
      recorded.emplace_front(device_, function_, inputs);
    }
    Tensors results = recorded.front().replay(inputs);
    variants_.splice(variants_.begin(), recorded);
    return results;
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
