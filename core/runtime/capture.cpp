#include "core/runtime/capture.h"

#include <cstring>

#include "core/runtime/backends.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "core/util/override.h"

namespace backreel::detail {
namespace {

constexpr Checks check("capture");

constinit thread_local Capture* capturing = nullptr;
constinit thread_local bool runs_on_cpu = false;

}  // namespace

class Capture::WriteTracker final : public Footprint::Observer {
 public:
  explicit WriteTracker(Capture& capture) : Footprint::Observer(capture.footprint_), capture_(capture) {}
  // Capture runs nothing, so the version counters are restored.
  ~WriteTracker() {
    for (const auto& [storage, version] : first_versions_) storage->version = version;
  }

  void written(const Tensor& tensor) override {
    if (capture_.footprint_.has_made(tensor)) return;
    check.that(tensor.device() == capture_.device_, "a replay repeats only what is done on ",
               capture_.device_, ", but the function writes to ", about(tensor));
    Footprint::Observer::written(tensor);
    Storage* storage = TensorImpl::of(tensor).storage.get();
    first_versions_.try_emplace(storage, storage->version);
  }

 private:
  Capture& capture_;
  std::unordered_map<Storage*, uint64_t> first_versions_;
};

Capture::Capture(Device device) : device_(device), pool_(runtime(device).allocator()) {}

Capture* Capture::in_progress() { return capturing; }

void Capture::run(const std::function<void()>& work) {
  graph_ = runtime(device_).capture([&] {
    const Override in_progress(capturing, this);
    const Override pool(PrivatePool::of_this_thread, &pool_);
    WriteTracker tracker(*this);  // NOLINT(misc-const-correctness): events change it.
    work();
    if (pool_.has_lost_block) throw std::bad_alloc();
  });
  kept_while_capturing_.clear();
  for (Upload& constant : constants_) upload(constant.destination, std::exchange(constant.bytes, {}).data());
  for (const auto& [storage, views] : footprint_.used()) {
    if (!storage->device.is_cpu()) continue;
    for (const Tensor& view : views) host_constants_.push_back({view, copy_of(view)});
  }
}

void Capture::check_nothing_escaped(Tensors handles) const {
  for (const auto* uploads : {&constants_, &refreshed_}) {
    for (const Upload& own : *uploads) handles.push_back(own.destination);
  }
  footprint_.check_nothing_escaped(handles);
}

void Capture::replay() {
  // Compared by their bytes, since a write through data() leaves no other trace.
  for (const auto& [tensor, as_captured] : host_constants_) {
    const size_t bytes = byte_count(tensor);
    check.that(bytes == 0 || std::memcmp(dense(tensor).raw_data(), as_captured.raw_data(), bytes) == 0,
               "the function read ", about(tensor),
               ", which has changed since. Pass it as an input, or keep it on ", device_);
  }
  for (const auto& guard : guards_) guard();
  for (const auto& [storage, views] : footprint_.written()) mark_written(views.front());
  for (Upload& values : refreshed_) {
    values.fill(values.bytes.data());
    upload(values.destination, values.bytes.data());
  }
  const Submission submission(device_);
  graph_->launch();
}

Tensor Capture::reserve(const Shape& shape, DType dtype) {
  const Override fresh(pool_.is_bypassed, true);
  return allocate(shape, dtype, device_);
}

Tensor Capture::refreshed(size_t bytes, Fill fill) {
  const Tensor destination = reserve({static_cast<int64_t>(bytes)}, u8);
  refreshed_.push_back({destination, std::vector<std::byte>(bytes), std::move(fill)});
  return destination;
}

Tensor Capture::constant(const Shape& shape, DType dtype, const void* host) {
  const Tensor destination = reserve(shape, dtype);
  const auto* first = static_cast<const std::byte*>(host);
  constants_.push_back({destination, {first, first + byte_count(destination)}, nullptr});
  return destination;
}

Draw Capture::next_draw() {
  if (first_draw_ == nullptr) {
    // Activation checkpointing would take it for a step of its function, which the recomputation lacks.
    const auto unobserved = StorageObserver::pause();
    const Tensor state = refreshed(sizeof(GeneratorState), [this](void* host) {
      const GeneratorState first = take_draws(draws_);
      std::memcpy(host, &first, sizeof(first));
    });
    first_draw_ = static_cast<const GeneratorState*>(state.raw_data());
  }
  return {.state = {.draw = draws_++}, .base = first_draw_};
}

CpuCapture::CpuCapture(Footprint& footprint) : Observer(footprint) { runs_on_cpu = true; }
CpuCapture::~CpuCapture() { runs_on_cpu = false; }
bool CpuCapture::is_in_progress() { return runs_on_cpu; }

void refuse_waiting_in_capture(const char* op) {
  Checks(op).that(
      capturing == nullptr && !runs_on_cpu,
      "it waits for the GPU, which runs nothing while a function is being captured. Return the tensor "
      "from the function, and make this call outside it");
}

void refuse_waiting_in_capture(const char* op, Device device) {
  if (device.is_cuda() || runs_on_cpu) refuse_waiting_in_capture(op);
}

void refuse_setting_in_capture(const char* op) {
  Checks(op).that(
      capturing == nullptr && !runs_on_cpu,
      "inside a captured function it would take effect only once. Make this call between replays");
}

Tensor values_from_host(Device device, size_t bytes, Capture::Fill fill) {
  if (capturing != nullptr && capturing->device() == device) {
    return capturing->refreshed(bytes, std::move(fill));
  }
  Tensor values = allocate({static_cast<int64_t>(bytes)}, u8, device);
  std::vector<std::byte> host(bytes);
  fill(host.data());
  upload(values, host.data());
  return values;
}

}  // namespace backreel::detail
