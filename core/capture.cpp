#include "capture.h"

#include <algorithm>
#include <cstring>

#include "backends.h"
#include "checks.h"
#include "copy.h"
#include "override.h"
#include "storage_observer.h"
#include "tensor_impl.h"

namespace backreel::detail {
namespace {

constexpr Checks check("capture");

constinit thread_local Capture* recording = nullptr;

const std::shared_ptr<Storage>& storage_of(const Tensor& tensor) { return TensorImpl::of(tensor).storage; }

void add_view(Tensors& views, const Tensor& tensor) {
  const auto is_the_same = [&tensor](const Tensor& known) {
    return TensorImpl::of(known).offset == TensorImpl::of(tensor).offset && known.shape() == tensor.shape() &&
           known.strides() == tensor.strides();
  };
  if (std::ranges::none_of(views, is_the_same)) views.push_back(tensor.detach());
}

bool any_overlaps(const std::unordered_map<const Storage*, Tensors>& views, const Tensor& tensor) {
  const Storage* own = storage_of(tensor).get();
  return std::ranges::any_of(views, [&](const auto& entry) {
    const auto& [storage, its_views] = entry;
    return (storage == own || storage->is_lent || own->is_lent) &&
           std::ranges::any_of(its_views, [&](const Tensor& view) { return may_overlap(view, tensor); });
  });
}

}  // namespace

class Capture::Observer final : public StorageObserver {
 public:
  explicit Observer(Capture& capture) : capture_(capture) {}
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  // Recording runs nothing, so its writes do not count.
  ~Observer() {
    for (const auto& [storage, version] : first_versions_) storage->version = version;
  }

  void made(const std::shared_ptr<Storage>& storage) override { capture_.made_[storage.get()] = storage; }

  void used(const Tensor& tensor) override {
    const Storage* storage = storage_of(tensor).get();
    if (!capture_.made_.contains(storage)) add_view(capture_.used_[storage], tensor);
  }

  void written(const Tensor& tensor) override {
    Storage* storage = storage_of(tensor).get();
    if (capture_.made_.contains(storage)) return;
    check.that(tensor.device() == capture_.device_, "a replay repeats only what is done on ",
               capture_.device_, ", but the function writes to ", about(tensor));
    add_view(capture_.written_[storage], tensor);
    first_versions_.try_emplace(storage, storage->version);
  }

 private:
  Capture& capture_;
  std::unordered_map<Storage*, uint64_t> first_versions_;
};

Capture::Capture(Device device) : device_(device), pool_(runtime(device).allocator()) {}

Capture* Capture::in_progress() { return recording; }

void Capture::record(const std::function<void()>& work) {
  graph_ = runtime(device_).record([&] {
    const Override in_progress(recording, this);
    const Override pool(PrivatePool::of_this_thread, &pool_);
    Observer observer(*this);  // NOLINT(misc-const-correctness): events change it.
    work();
    if (pool_.has_lost_block) throw std::bad_alloc();
  });
  kept_while_recording_.clear();
  for (Upload& constant : constants_) upload(constant.destination, std::exchange(constant.bytes, {}).data());
  for (const auto& [storage, views] : used_) {
    if (!storage->device.is_cpu()) continue;
    for (const Tensor& view : views) host_constants_.push_back({view, copy_of(view)});
  }
}

void Capture::check_nothing_escaped(const Tensors& handles) const {
  ByStorage<int64_t> owners;
  for (const Tensor& handle : handles) {
    if (handle.defined()) ++owners[storage_of(handle).get()];
  }
  for (const auto* uploads : {&constants_, &refreshed_}) {
    for (const Upload& own : *uploads) ++owners[storage_of(own.destination).get()];
  }
  for (const auto& [address, storage] : made_) {
    check.that(
        storage.use_count() <= owners[address],
        "the function stored a tensor in a variable outside it, which a replay would not do again. Return "
        "the tensor, or copy_ it into one that is made before the first call");
  }
}

void Capture::replay() {
  // By their bytes, since a write through data() leaves no other trace.
  for (const auto& [tensor, as_recorded] : host_constants_) {
    const size_t bytes = byte_count(tensor);
    check.that(bytes == 0 || std::memcmp(dense(tensor).raw_data(), as_recorded.raw_data(), bytes) == 0,
               "the function read ", about(tensor),
               ", which has changed since. Pass it as an input, or keep it on ", device_);
  }
  for (const auto& guard : guards_) guard();
  for (const auto& [storage, views] : written_) mark_written(views.front());
  for (Upload& values : refreshed_) {
    values.fill(values.bytes.data());
    upload(values.destination, values.bytes.data());
  }
  const Submission submission(device_);
  graph_->launch();
}

bool Capture::uses(const Tensor& tensor) const { return any_overlaps(used_, tensor); }
bool Capture::writes(const Tensor& tensor) const { return any_overlaps(written_, tensor); }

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
    const Tensor state = refreshed(sizeof(GeneratorState), [this](void* host) {
      const GeneratorState first = take_draws(draws_);
      std::memcpy(host, &first, sizeof(first));
    });
    first_draw_ = static_cast<const GeneratorState*>(state.raw_data());
  }
  return {.state = {.draw = draws_++}, .base = first_draw_};
}

void refuse_waiting_in_capture(const char* op) {
  Checks(op).that(
      recording == nullptr,
      "it waits for the GPU, which runs nothing while a function is being captured. Return the tensor "
      "from the function, and make this call outside it");
}

void refuse_waiting_in_capture(const char* op, Device device) {
  if (device.is_cuda()) refuse_waiting_in_capture(op);
}

void refuse_setting_in_capture(const char* op) {
  Checks(op).that(
      recording == nullptr,
      "inside a captured function it would take effect only once. Make this call between replays");
}

Tensor values_from_host(Device device, size_t bytes, Capture::Fill fill) {
  if (recording != nullptr && recording->device() == device) {
    return recording->refreshed(bytes, std::move(fill));
  }
  Tensor values = allocate({static_cast<int64_t>(bytes)}, u8, device);
  std::vector<std::byte> host(bytes);
  fill(host.data());
  upload(values, host.data());
  return values;
}

}  // namespace backreel::detail
