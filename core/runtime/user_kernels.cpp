#include "core/runtime/user_kernels.h"

#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/storage_observer.h"
#include "core/util/override.h"

namespace backreel::detail {
namespace {

struct AddressWatch final : StorageObserver {
  explicit AddressWatch(Device device) : device(device) {}

  void used(const Tensor& tensor) override {
    if (is_in_users_code() && tensor.device() == device && tensor.numel() > 0) user_has_address = true;
  }

  Device device;
  bool user_has_address = false;
  bool has_stream = false;
};

constinit thread_local AddressWatch* watch = nullptr;

}  // namespace

void watch_user_kernels(Device device, const std::function<void()>& work) {
  AddressWatch seen(device);
  const Override on_this_thread(watch, &seen);
  const Override users_code(open_spans, 0);
  work();
  Checks("capture").that(seen.has_stream || !seen.user_has_address,
                         "the function takes the address of a tensor on ", device,
                         ", but does not call cuda_stream(), so a replay would lack its own kernels. Call "
                         "cuda_stream() inside the function, and launch on what it returns there");
}

void note_cuda_stream_call() {
  if (watch != nullptr) watch->has_stream = true;
}

void note_launch() {
  if (watch != nullptr && is_in_users_code()) watch->user_has_address = false;
}

}  // namespace backreel::detail
