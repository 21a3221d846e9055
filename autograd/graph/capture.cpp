#include "core/runtime/capture.h"

#include <backreel/autograd.h>
#include <backreel/capture.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "autograd/accumulated_grad.h"
#include "autograd/grad_mode.h"
#include "autograd/graph/captured_grads.h"
#include "autograd/in_place.h"
#include "autograd/segment.h"
#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/storage_observer.h"
#include "core/util/override.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("capture");

// Whether `slot` can stand in for the tensor. Either may be undefined.
bool fits(const Tensor& slot, const Tensor& tensor) {
  if (!slot.defined() || !tensor.defined()) return slot.defined() == tensor.defined();
  return slot.shape() == tensor.shape() && slot.dtype() == tensor.dtype();
}

// The function's copies of its inputs.
class InputSlots {
 public:
  // A user's own code may write to a slot whose address it takes.
  class Observer final : public StorageObserver {
   public:
    explicit Observer(InputSlots& slots) : slots_(slots) {}

    void used(const Tensor& tensor) override {
      if (is_in_users_code()) slots_.addressed_.insert(TensorImpl::of(tensor).storage.get());
    }

   private:
    InputSlots& slots_;
  };

  // `allocate` takes a shape and a dtype. It returns the handles to call the function with.
  Tensors make(const Tensors& inputs, const auto& allocate) {
    Tensors handles;
    for (const Tensor& input : inputs) {
      handles.push_back(
          slots_.emplace_back(input.defined() ? allocate(input.shape(), input.dtype()) : Tensor{}).detach());
    }
    return handles;
  }

  const Tensors& tensors() const { return slots_; }

  void copy_in(const Tensors& inputs) const {
    for (size_t i = 0; i < inputs.size(); ++i) fill_slot(slots_[i], inputs[i]);
  }

  void copy_back(const Tensors& inputs) const {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (is_written(i)) {
        Tensor(inputs[i]).copy_(slots_[i]);
      } else if (may_have_changed(i, inputs[i])) {
        copy_into(inputs[i], slots_[i]);  // As with any write through an address, the tape is not told.
      }
    }
  }

  // A write would not show in the copy of another view of the same elements.
  void check_copies_will_do(const Tensors& inputs, const Footprint& footprint) const {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i].defined()) continue;
      if (is_written(i)) check_writable(check, inputs[i]);
      bool clashes = is_written(i) ? footprint.uses(inputs[i]) : footprint.writes(inputs[i]);
      for (size_t other = 0; other < inputs.size() && is_written(i); ++other) {
        clashes = clashes || (other != i && may_overlap(inputs[i], inputs[other]));
      }
      check.that(
          !clashes, "inputs are copied, but input ", i, " (", about(inputs[i]),
          ") overlaps another tensor that the function uses, and one of them is written to. Pass a clone()");
    }
  }

 private:
  bool is_written(size_t i) const {
    return slots_[i].defined() && TensorImpl::of(slots_[i]).storage->version > 0;
  }

  // The CPU compares, since its memory may be read-only or shared with other threads.
  bool may_have_changed(size_t i, const Tensor& input) const {
    if (!input.defined() || !addressed_.contains(TensorImpl::of(slots_[i]).storage.get())) return false;
    if (input.device() != slots_[i].device() || repeats_elements(input) || input.numel() == 0) return false;
    return input.device().is_cuda() ||
           std::memcmp(dense(input).raw_data(), slots_[i].raw_data(), byte_count(input)) != 0;
  }

  Tensors slots_;
  std::set<const Storage*> addressed_;
};

// With no graph to replay, the CPU calls the function every time, but under the same rules.
Tensors run_on_cpu(const MultiFunction& function, const Tensors& inputs) {
  Footprint footprint;
  CapturedGrads grads;
  InputSlots slots;
  Tensors handles;
  {
    const CpuCapture capture(footprint);
    handles = slots.make(
        inputs, [](const Shape& shape, DType dtype) { return allocate(shape, dtype, Device::cpu()); });
  }
  slots.copy_in(inputs);
  Tensors outputs;
  {
    const Override noted(CapturedGrads::of_this_thread, &grads);
    const Override users_code(open_spans, 0);
    const CpuCapture capture(footprint);
    const InputSlots::Observer addresses(slots);
    for (const Tensor& output : function(handles)) outputs.push_back(output.detach());
  }

  handles = slots.tensors();
  handles.insert(handles.end(), outputs.begin(), outputs.end());
  grads.list_handles_of_leaves(handles);
  footprint.check_nothing_escaped(std::exchange(handles, {}));
  slots.check_copies_will_do(inputs, footprint);
  slots.copy_back(inputs);
  for (Tensor& output : outputs) {
    if (output.defined() && !is_spare(output)) output = copy_of(output);
  }
  return outputs;
}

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
    const Override noted(CapturedGrads::of_this_thread, &grads_);
    try {
      capture_.run([&] {
        const Tracking::Observer observer(tracking_);
        const InputSlots::Observer addresses(slots_);
        const Tensors handles = slots_.make(
            inputs, [this](const Shape& shape, DType dtype) { return capture_.reserve(shape, dtype); });
        for (const Tensor& output : function(handles)) outputs_.push_back(output.detach());
      });
    } catch (...) {
      grads_.restore_leaves();
      throw;
    }
    grads_.restore_leaves();

    Tensors handles = slots_.tensors();
    handles.insert(handles.end(), outputs_.begin(), outputs_.end());
    grads_.adopt_left(handles);
    capture_.check_nothing_escaped(std::move(handles));
  }

  bool serves(const Tensors& inputs) const {
    return records_tape_ == is_grad_enabled() && std::ranges::equal(slots_.tensors(), inputs, fits) &&
           grads_.are_as_recorded() && tracking_.is_as_recorded();
  }

  Tensors replay(const Tensors& inputs) {
    const Span span("replay");
    slots_.check_copies_will_do(inputs, capture_.footprint());
    // Allocating comes first, so that a call which runs out of memory has not taken its step.
    Tensors results;
    for (const Tensor& output : outputs_) {
      results.push_back(output.defined() ? allocate_like(output, output.shape()) : Tensor{});
    }
    slots_.copy_in(inputs);
    std::vector<LeafGradient> left = grads_.before_replay();
    capture_.replay();
    grads_.after_replay(std::move(left));
    slots_.copy_back(inputs);
    // The next replay overwrites the graph's own.
    for (size_t i = 0; i < results.size(); ++i) fill_slot(results[i], outputs_[i]);
    return results;
  }

 private:
  Capture capture_;
  bool records_tape_ = is_grad_enabled();
  InputSlots slots_;
  Tensors outputs_;
  CapturedGrads grads_;
  Tracking tracking_;
};

class CapturedFunction {
 public:
  CapturedFunction(Device device, MultiFunction function) : device_(device), function_(std::move(function)) {}

  Tensors call(const Tensors& inputs) {
    // An outer capture or a checkpoint must see each op.
    if (Capture::in_progress() != nullptr || CpuCapture::is_in_progress() || is_inside_segment()) {
      return function_(inputs);
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      check.that(!is_tracked(inputs[i]), "inputs are copied, so no gradient would reach input ", i, " (",
                 about(inputs[i]), "). Let the function close over a parameter, or pass detach()");
    }
    if (device_.is_cpu()) return run_on_cpu(function_, inputs);
    const auto found =
        std::ranges::find_if(variants_, [&](const Variant& known) { return known.serves(inputs); });
    if (found == variants_.end()) return record_and_replay(inputs);
    variants_.splice(variants_.begin(), variants_, found);
    return found->replay(inputs);
  }

 private:
  // Each holds memory for all that its function makes.
  static constexpr size_t kMaxVariants = 8;

  // The graph is kept only once it has run, so a call that fails gives its memory back.
  Tensors record_and_replay(const Tensors& inputs) {
    std::list<Variant> recorded;
    {
      const Span span("capture");
      if (variants_.size() == kMaxVariants) variants_.pop_back();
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

MultiFunction capture(Device device, MultiFunction function) {
  check.that(function != nullptr, "the function is empty");
  return [captured = std::make_shared<CapturedFunction>(device, std::move(function))](const Tensors& inputs) {
    return captured->call(inputs);
  };
}

Function capture(Device device, Function function) {
  check.that(function != nullptr, "the function is empty");
  MultiFunction listed = [function = std::move(function)](const Tensors& inputs) {
    return Tensors{function(inputs)};
  };
  return
      [captured = capture(device, std::move(listed))](const Tensors& inputs) { return captured(inputs)[0]; };
}

}  // namespace backreel
