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

}  // namespace

// A replay repeats only what was done to the GPU's memory. What the work reads on the CPU is fixed, so it
// must stay as it is.
class Capture::Observer final : public StorageObserver {
 public:
  explicit Observer(Capture& capture) : capture_(capture) {}

  void made(const std::shared_ptr<Storage>& storage) override { capture_.made_[storage.get()] = storage; }

  void used(const Tensor& tensor) override {
    const Storage* storage = storage_of(tensor).get();
    if (capture_.made_.contains(storage)) return;
    if (tensor.device().is_cpu()) {
      capture_.host_constants_.try_emplace(storage, HostConstant{tensor.detach(), storage->version});
    } else {
      capture_.used_.try_emplace(storage, tensor.detach());
    }
  }

  void written(const Tensor& tensor) override {
    const Storage* storage = storage_of(tensor).get();
    if (capture_.made_.contains(storage)) return;
    check.that(tensor.device() == capture_.device_, "a replay repeats only what is done on ",
               capture_.device_, ", but the function writes to ", about(tensor));
    capture_.written_.try_emplace(storage, tensor.detach());
  }

 private:
  Capture& capture_;
};

Capture::Capture(Device device) : device_(device), pool_(runtime(device).allocator()) {}

Capture* Capture::in_progress() { return recording; }

void Capture::record(const std::function<void()>& work) {
  graph_ = runtime(device_).record([&] {
    const Override in_progress(recording, this);
    const Override pool(PrivatePool::of_this_thread, &pool_);
    Observer observer(*this);
    work();
  });
  for (Upload& constant : constants_) upload(constant.destination, std::exchange(constant.bytes, {}).data());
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
  for (const auto& [storage, constant] : host_constants_) {
    check.that(storage->version == constant.version, "the function read ", about(constant.tensor),
               ", which has changed since. Pass it as an input, or keep it on ", device_);
  }
  for (const auto& [storage, tensor] : written_) mark_written(tensor);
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
    const Tensor state = refreshed(sizeof(GeneratorState), [this](void* host) {
      const GeneratorState first = take_draws(draws_);
      std::memcpy(host, &first, sizeof(first));
    });
    first_draw_ = static_cast<const GeneratorState*>(state.raw_data());
  }
  return {.state = {.draw = draws_++}, .base = first_draw_};
}

void refuse_waiting_in_capture(const char* op, Device device) {
  Checks(op).that(
      recording == nullptr || device.is_cpu(),
      "it waits for the GPU, which runs nothing while a function is being captured. Return the tensor "
      "from the function, and make this call outside it");
}

void refuse_setting_in_capture(const char* op) {
  Checks(op).that(
      recording == nullptr,
      "inside a captured function it would take effect only once. Make this call between replays");
}

Tensor values_from_host(Device device, size_t bytes, Capture::Fill fill) {
  if (recording != nullptr && recording->device() == device)
    return recording->refreshed(bytes, std::move(fill));
  Tensor values = allocate({static_cast<int64_t>(bytes)}, u8, device);
  std::vector<std::byte> host(bytes);
  fill(host.data());
  upload(values, host.data());
  return values;
}

}  // namespace backreel::detail
