#include "core/runtime/runtime.h"

#include "core/tensor/checks.h"

namespace backreel::detail {
namespace {

constinit thread_local Runtime* accessed = nullptr;

}  // namespace

StreamAccess::StreamAccess(Runtime& runtime, Mode mode) {
  if (accessed == &runtime) return;
  Checks("capture").that(accessed == nullptr, "the function must keep to the GPU that it is captured on");
  if (mode == Mode::alone) {
    alone_ = std::unique_lock(runtime.stream_mutex_);
  } else {
    shared_ = std::shared_lock(runtime.stream_mutex_);
  }
  accessed = &runtime;
}

StreamAccess::~StreamAccess() {
  if (shared_ || alone_) accessed = nullptr;
}

}  // namespace backreel::detail
