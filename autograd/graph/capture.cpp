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
#include "autograd/recompute/segment.h"
#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/storage_observer.h"
#include "core/util/override.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("capture");

// Whether `buffer` has the tensor's shape and dtype. Either may be undefined.
bool fits(const Tensor& buffer, const Tensor& tensor) {
  if (!buffer.defined() || !tensor.defined()) return buffer.defined() == tensor.defined();
  return buffer.shape() == tensor.shape() && buffer.dtype() == tensor.dtype();
}

// Copies of the inputs at fixed addresses, which is where the graph reads them.
class StaticInputs {
 public:
  // Notes the copies whose address a user's code takes, since it may write to them.
  class Observer final : public StorageObserver {
   public:
    explicit Observer(StaticInputs& owner) : owner_(owner) {}

    void used(const Tensor& tensor) override {
      if (is_in_users_code()) owner_.addressed_.insert(TensorImpl::of(tensor).storage.get());
    }

   private:
    StaticInputs& owner_;
  };

  // `allocate` takes a shape and a dtype. It returns the handles to call the function with.
  Tensors make(const Tensors& inputs, const auto& allocate) {
    Tensors handles;
    for (const Tensor& input : inputs) {
      handles.push_back(
          buffers_.emplace_back(input.defined() ? allocate(input.shape(), input.dtype()) : Tensor{})
              .detach());
    }
    return handles;
  }

  const Tensors& tensors() const { return buffers_; }

  void copy_in(const Tensors& inputs) const {
    for (size_t i = 0; i < inputs.size(); ++i) copy_to_static(buffers_[i], inputs[i]);
  }

  void copy_back(const Tensors& inputs) const {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (is_written(i)) {
        Tensor(inputs[i]).copy_(buffers_[i]);
      } else if (may_have_changed(i, inputs[i])) {
        copy_into(inputs[i], buffers_[i]);  // As with any write through an address, the tape is not told.
      }
    }
  }

  // A write would not show in the copy of another view of the same elements.
  void check_no_aliasing(const Tensors& inputs, const Footprint& footprint) const {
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
    return buffers_[i].defined() && TensorImpl::of(buffers_[i]).storage->version > 0;
  }

  // The CPU compares, since its memory may be read-only or shared with other threads.
  bool may_have_changed(size_t i, const Tensor& input) const {
    if (!input.defined() || !addressed_.contains(TensorImpl::of(buffers_[i]).storage.get())) return false;
    if (input.device() != buffers_[i].device() || repeats_elements(input) || input.numel() == 0) return false;
    return input.device().is_cuda() ||
           std::memcmp(dense(input).raw_data(), buffers_[i].raw_data(), byte_count(input)) != 0;
  }

  Tensors buffers_;
  std::set<const Storage*> addressed_;
};

// With no graph to replay, the CPU calls the function every time, but under the same rules.
Tensors run_on_cpu(const MultiFunction& function, const Tensors& inputs) {
  Footprint footprint;
  CapturedGrads grads;
  StaticInputs static_inputs;
  Tensors handles;
  {
    const CpuCapture capture(footprint);
    handles = static_inputs.make(
        inputs, [](const Shape& shape, DType dtype) { return allocate(shape, dtype, Device::cpu()); });
  }
  static_inputs.copy_in(inputs);
  Tensors outputs;
  {
    const Override noted(CapturedGrads::of_this_thread, &grads);
    const Override users_code(open_spans, 0);
    const CpuCapture capture(footprint);
    const StaticInputs::Observer addresses(static_inputs);
    for (const Tensor& output : function(handles)) outputs.push_back(output.detach());
  }

  handles = static_inputs.tensors();
  handles.insert(handles.end(), outputs.begin(), outputs.end());
  grads.list_handles_of_leaves(handles);
  footprint.check_nothing_escaped(std::exchange(handles, {}));
  static_inputs.check_no_aliasing(inputs, footprint);
  static_inputs.copy_back(inputs);
  for (Tensor& output : outputs) {
    if (output.defined() && !is_reusable(output)) output = copy_of(output);
  }
  return outputs;
}

// Guards a graph against a change in requires_grad or gradient dtype, which changes the kernels to launch.
class TrackingGuard {
 public:
  class Observer final : public StorageObserver {
   public:
    explicit Observer(TrackingGuard& tracking) : tracking_(tracking) {}
    ~Observer() {
      std::erase_if(tracking_.states_, [](const auto& entry) { return entry.first.expired(); });
    }

    void asked_if_tracked(const Tensor& tensor) override {
      tracking_.states_.try_emplace(TensorImpl::weak_handle(tensor), state_of(TensorImpl::of(tensor)));
    }

   private:
    TrackingGuard& tracking_;
  };

  bool matches_capture() const {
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

// A function's graph for one combination of input shapes, dtypes and autograd state.
class CapturedGraph {
 public:
  CapturedGraph(Device device, const MultiFunction& function, const Tensors& inputs) : capture_(device) {
    const Override noted(CapturedGrads::of_this_thread, &grads_);
    try {
      capture_.run([&] {
        const TrackingGuard::Observer observer(tracking_);
        const StaticInputs::Observer addresses(static_inputs_);
        const Tensors handles = static_inputs_.make(
            inputs, [this](const Shape& shape, DType dtype) { return capture_.reserve(shape, dtype); });
        for (const Tensor& output : function(handles)) outputs_.push_back(output.detach());
      });
    } catch (...) {
      grads_.restore_leaves();
      throw;
    }
    grads_.restore_leaves();

    Tensors handles = static_inputs_.tensors();
    handles.insert(handles.end(), outputs_.begin(), outputs_.end());
    grads_.adopt_results(handles);
    capture_.check_nothing_escaped(std::move(handles));
  }

  bool matches(const Tensors& inputs) const {
    return records_tape_ == is_grad_enabled() && std::ranges::equal(static_inputs_.tensors(), inputs, fits) &&
           grads_.match_capture() && tracking_.matches_capture();
  }

  Tensors replay(const Tensors& inputs) {
    const Span span("replay");
    static_inputs_.check_no_aliasing(inputs, capture_.footprint());
    // Allocating comes first, so that a call which runs out of memory has not taken its step.
    Tensors results;
    for (const Tensor& output : outputs_) {
      results.push_back(output.defined() ? allocate_like(output, output.shape()) : Tensor{});
    }
    static_inputs_.copy_in(inputs);
    std::vector<LeafGradient> grad_results = grads_.before_replay();
    capture_.replay();
    grads_.after_replay(std::move(grad_results));
    static_inputs_.copy_back(inputs);
    // The next replay overwrites the graph's outputs.
    for (size_t i = 0; i < results.size(); ++i) copy_to_static(results[i], outputs_[i]);
    return results;
  }

 private:
  Capture capture_;
  bool records_tape_ = is_grad_enabled();
  StaticInputs static_inputs_;
  Tensors outputs_;
  CapturedGrads grads_;
  TrackingGuard tracking_;
};

class CapturedFunction {
 public:
  CapturedFunction(Device device, MultiFunction function) : device_(device), function_(std::move(function)) {}

  Tensors call(const Tensors& inputs) {
    // An outer capture or activation checkpoint must see each op.
    if (Capture::in_progress() != nullptr || CpuCapture::is_in_progress() || is_inside_segment()) {
      return function_(inputs);
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      check.that(!is_tracked(inputs[i]), "inputs are copied, so no gradient would reach input ", i, " (",
                 about(inputs[i]), "). Let the function close over a parameter, or pass detach()");
    }
    if (device_.is_cpu()) return run_on_cpu(function_, inputs);
    const auto found =
        std::ranges::find_if(graphs_, [&](const CapturedGraph& known) { return known.matches(inputs); });
    if (found == graphs_.end()) return capture_and_replay(inputs);
    graphs_.splice(graphs_.begin(), graphs_, found);
    return found->replay(inputs);
  }

 private:
  // Each graph holds the memory of every tensor that its function makes.
  static constexpr size_t kMaxGraphs = 8;

  // The graph is kept only once it has run, so a call that fails gives its memory back.
  Tensors capture_and_replay(const Tensors& inputs) {
    std::list<CapturedGraph> captured;
    {
      const Span span("capture");
      if (graphs_.size() == kMaxGraphs) graphs_.pop_back();
      captured.emplace_front(device_, function_, inputs);
    }
    Tensors results = captured.front().replay(inputs);
    graphs_.splice(graphs_.begin(), captured);
    return results;
  }

  Device device_;
  MultiFunction function_;
  std::list<CapturedGraph> graphs_;  // Most recently used first.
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
