#include "core/runtime/runtime.h"

#include "core/tensor/checks.h"

namespace backreel::detail {
namespace {

constinit thread_local Runtime* accessed = nullptr;

}  // namespace

void throw_fault(const Fault& fault) {
  std::string text = fault.pattern;
  for (const int64_t value : fault.values) {
    const size_t gap = text.find("{}");
    if (gap != std::string::npos) text.replace(gap, 2, std::to_string(value));
  }
  Checks(fault.op).fail(text);
}

StreamAccess::StreamAccess(Runtime& runtime, Mode mode) {
  if (accessed == &runtime) return;
  Checks("capture").that(accessed == nullptr, "the function must keep to the GPU that it is captured on");
  if (mode == Mode::exclusive) {
    exclusive_ = std::unique_lock(runtime.stream_mutex_);
  } else {
    shared_ = std::shared_lock(runtime.stream_mutex_);
  }
  accessed = &runtime;
}

StreamAccess::~StreamAccess() {
  if (shared_ || exclusive_) accessed = nullptr;
}

}  // namespace backreel::detail
