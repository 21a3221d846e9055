#include <backreel/device.h>

#include <charconv>
#include <ostream>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/runtime/capture.h"
#include "core/runtime/user_kernels.h"
#include "core/tensor/checks.h"
#include "core/util/fork.h"

namespace backreel {
namespace {

const detail::GpuSearch& gpus() {
  return detail::made_once([] { return detail::find_gpus(); });
}

}  // namespace

int cuda_device_count() { return gpus().count; }

Device Device::cuda(int index) {
  constexpr detail::Checks check("Device::cuda");
  check.that(gpus().count > 0, "there is no GPU: ", gpus().why_none);
  check.that(index >= 0 && index < gpus().count, "the index must be from 0 to ", gpus().count - 1,
             ", but is ", index);
  return Device(index);
}

Device Device::best() { return cuda_device_count() > 0 ? cuda() : cpu(); }

Device Device::parse(std::string_view name) {
  if (name == "cpu") return cpu();
  if (name == "cuda") return cuda();
  if (name == "auto") return best();
  constexpr std::string_view kPrefix = "cuda:";
  if (name.starts_with(kPrefix)) {
    int index = 0;
    const char* end = name.data() + name.size();
    const auto [stop, error] = std::from_chars(name.data() + kPrefix.size(), end, index);
    if (error == std::errc{} && stop == end) return cuda(index);
  }
  detail::Checks("Device::parse").fail("the name must be cpu, cuda, cuda:N or auto, but is '", name, "'");
}

std::ostream& operator<<(std::ostream& out, Device device) {
  return out << (device.is_cpu() ? "cpu" : "cuda:" + std::to_string(device.index()));
}

void synchronize(Device device) {
  detail::refuse_waiting_in_capture("synchronize", device);
  const detail::Span span("synchronize");
  detail::runtime(device).synchronize();
}

CUstream_st* cuda_stream(Device device) {
  detail::Checks("cuda_stream").that(device.is_cuda(), "the device must be a GPU, but is ", device);
  detail::Runtime& runtime = detail::runtime(device);
  runtime.make_current();
  detail::note_cuda_stream_call();
  return runtime.stream();
}

}  // namespace backreel
