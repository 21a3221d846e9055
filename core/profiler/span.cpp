#include "core/profiler/span.h"

#if BACKREEL_WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <mutex>
#include <optional>

#include "core/profiler/log.h"
#include "core/runtime/backends.h"
#include "core/runtime/capture.h"
#include "core/tensor/tensor_impl.h"
#include "core/util/fork.h"

namespace backreel::detail {
namespace {

// Never destroyed, since ops may run while the program ends.
struct Listeners {
  ForkSafeMutex mutex;
  std::vector<ProfileLog*> logs;

  static Listeners& all() {
    return *made_once([] { return new Listeners; });
  }
};

// A span that cannot be logged is left out. A broken GPU shows itself at the next call.
void for_each_log(const auto& event) noexcept try {
  Listeners& listeners = Listeners::all();
  const std::scoped_lock lock(listeners.mutex);
  for (ProfileLog* log : listeners.logs) event(*log);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
}

// Nsight's tools attach by NVTX's own variable. The first call also acts on BACKREEL_PROFILE.
bool has_nvtx_tool() {
  return made_once([] {
    start_profiler_from_environment();
    const bool is_attached = BACKREEL_WITH_CUDA != 0 && std::getenv("NVTX_INJECTION64_PATH") != nullptr;
    if (!is_attached) --span_listeners;
    return is_attached;
  });
}

int thread_number() {
  static constinit std::atomic<int> threads = 0;
  thread_local const int number = threads++;
  return number;
}

// Elements that repeat count once.
int64_t distinct_bytes(const Tensor& tensor) {
  auto bytes = static_cast<int64_t>(element_size(tensor.dtype()));
  for (int axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.strides()[axis] != 0 || tensor.shape()[axis] == 0) bytes *= tensor.shape()[axis];
  }
  return bytes;
}

class OpenSpan;
constinit thread_local OpenSpan* current_span = nullptr;

// A kernel's tensors are those whose pointers were taken since the kernel before it.
class OpenSpan final : public StorageObserver {
 public:
  OpenSpan(std::string_view name, Span::Kind kind)
      : op_(name, kind == Span::Kind::backward), kind_(kind), outer_(std::exchange(current_span, this)) {}

  ~OpenSpan() {
    const ProfileClock::duration length = ProfileClock::now() - start_;
    current_span = outer_;
    if (outer_ != nullptr) outer_->inner_length_ += length;
    for_each_log([&](ProfileLog& log) {
      log.add(HostCall{op_, thread_number(), start_, length, length - inner_length_, bytes_});
    });
  }

  bool is_region() const { return kind_ == Span::Kind::region; }

  void used(const Tensor& tensor) override {
    if (current_span != this) return;
    operand(tensor).bytes = distinct_bytes(tensor);
  }

  void touches_only(const Tensor& tensor, int64_t elements) {
    operand(tensor).max_bytes = elements * static_cast<int64_t>(element_size(tensor.dtype()));
  }

  bool begin_work(Device device) {
    if (work_) return false;
    for (const auto& [place, operand] : operands_) bytes_ += std::min(operand.bytes, operand.max_bytes);
    operands_.clear();
    if (device.is_cuda() && Capture::in_progress() != nullptr) return false;
    work_ = Work{device, runtime(device).now(), ProfileClock::now()};
    if (device.is_cuda()) report_before_gpu_ends();
    return true;
  }

  void end_work() noexcept {
    const std::optional<Work> work = std::exchange(work_, std::nullopt);
    if (!work) return;
    const ProfileClock::duration length = ProfileClock::now() - work->submitted;
    std::shared_ptr<const Event> end;
    for_each_log([&](ProfileLog& log) {
      if (work->device.is_cpu()) return log.add_cpu_work(op_, length);
      if (!end) end = runtime(work->device).now();
      log.add(QueuedWork{op_, work->device, work->start, end});
    });
  }

 private:
  struct Work {
    Device device;
    std::shared_ptr<const Event> start;
    ProfileClock::time_point submitted;
  };

  struct Operand {
    int64_t bytes = 0;
    int64_t max_bytes = std::numeric_limits<int64_t>::max();
  };

  Operand& operand(const Tensor& tensor) {
    const TensorImpl& impl = TensorImpl::of(tensor);
    return operands_[{impl.storage.get(), impl.offset}];
  }

  OpKey op_;
  Span::Kind kind_;
  OpenSpan* outer_;
  std::map<std::pair<const Storage*, int64_t>, Operand> operands_;
  int64_t bytes_ = 0;
  std::optional<Work> work_;
  ProfileClock::duration inner_length_{};
  ProfileClock::time_point start_ = ProfileClock::now();
};

}  // namespace

void start_logging(ProfileLog& log) {
  Listeners& listeners = Listeners::all();
  const std::scoped_lock lock(listeners.mutex);
  listeners.logs.push_back(&log);
  ++running_profilers;
  ++span_listeners;
}

void stop_logging(ProfileLog& log) {
  Listeners& listeners = Listeners::all();
  const std::scoped_lock lock(listeners.mutex);
  if (std::erase(listeners.logs, &log) == 0) return;
  --running_profilers;
  --span_listeners;
}

// The push comes after all that can throw, so that it always gets its pop.
Span::State Span::open(std::string_view name, Kind kind) {
  const std::string range = has_nvtx_tool() ? display_name(name, kind == Kind::backward) : "";
  const bool is_profiled = running_profilers > 0 && (current_span == nullptr || current_span->is_region());
  if (is_profiled) new OpenSpan(name, kind);  // `current_span` owns it.
#if BACKREEL_WITH_CUDA
  if (has_nvtx_tool()) nvtxRangePushA(range.c_str());
#endif
  return is_profiled ? State::profiled : State::unprofiled;
}

void Span::close(State state) noexcept {
#if BACKREEL_WITH_CUDA
  if (has_nvtx_tool()) nvtxRangePop();
#endif
  if (state == State::profiled) delete current_span;
}

void touches_only(const Tensor& tensor, int64_t elements) {
  if (current_span != nullptr) current_span->touches_only(tensor, elements);
}

bool DeviceSpan::open(Device device) { return current_span != nullptr && current_span->begin_work(device); }

void DeviceSpan::close() noexcept { current_span->end_work(); }

}  // namespace backreel::detail
