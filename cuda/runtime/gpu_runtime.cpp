#include "cuda/runtime/gpu_runtime.h"

#include <algorithm>

#include "core/runtime/backends.h"
#include "core/runtime/user_kernels.h"
#include "core/tensor/checks.h"
#include "core/util/message.h"
#include "cuda/runtime/gpu_code.h"
#include "cuda/runtime/per_gpu.h"
#include "cuda/runtime/status.h"

namespace backreel::detail {
namespace gpu {
namespace {

cudaStream_t create_stream(unsigned flags) {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, flags), "create a stream");
  return stream;
}

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, which, index), "describe the GPU");
  return value;
}

GpuTraits query_traits(int index) {
  return {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, index),
          .compute_capability = (10 * attribute(cudaDevAttrComputeCapabilityMajor, index)) +
                                attribute(cudaDevAttrComputeCapabilityMinor, index),
          .shared_bytes_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
          .f32_to_f64_ratio = attribute(cudaDevAttrSingleToDoublePrecisionPerfRatio, index),
          .access_window_bytes = attribute(cudaDevAttrMaxAccessPolicyWindowSize, index)};
}

template <class T>
T* new_zeroed(cudaStream_t stream, size_t count = 1) {
  void* block = nullptr;
  check_cuda(cudaMalloc(&block, count * sizeof(T)), "start the GPU");
  check_cuda(cudaMemsetAsync(block, 0, count * sizeof(T), stream), "start the GPU");
  return static_cast<T*>(block);
}

class CudaEvent final : public Event {
 public:
  CudaEvent(const GpuContext& context, cudaStream_t stream) : context_(context) {
    const DeviceGuard guard(context_);
    check_cuda(cudaEventCreate(&event_), "create an event");
    check_cuda(cudaEventRecord(event_, stream), "record an event");
  }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override {
    const DeviceGuard guard(context_);
    if (cudaEventDestroy(event_) != cudaSuccess) cudaGetLastError();
  }

  bool has_passed() const override {
    const DeviceGuard guard(context_);
    return cudaEventQuery(event_) != cudaErrorNotReady;
  }

  void wait() const override {
    const DeviceGuard guard(context_);
    const RelaxedCapture relaxed;
    check_cuda(cudaEventSynchronize(event_), "finish the GPU's work");
  }

  double seconds_since(const Event& earlier) const override {
    cudaEvent_t start = static_cast<const CudaEvent&>(earlier).event_;
    float milliseconds = 0;
    const DeviceGuard guard(context_);
    earlier.wait();
    wait();
    check_cuda(cudaEventElapsedTime(&milliseconds, start, event_), "time the GPU's work");
    return milliseconds / 1e3;
  }

 private:
  const GpuContext& context_;
  cudaEvent_t event_ = nullptr;
};

}  // namespace

GpuRuntime& GpuRuntime::of(Gpu device) {
  return once_per_gpu(device, [device] {
    const DeviceGuard guard(gpu_context(device));
    const RelaxedCapture relaxed;
    // If the build has no code for this GPU, the first call fails, whichever kernels it needs.
    return new GpuRuntime(device.index, architecture_of_code_for(device));
  });
}

GpuRuntime::GpuRuntime(int index, int code_architecture)
    : Runtime(message("cuda:", index), std::nullopt),
      index_(index),
      code_architecture_(code_architecture),
      context_(gpu_context(Gpu{index})),
      stream_(create_stream(cudaStreamDefault)),
      capture_stream_(create_stream(cudaStreamNonBlocking)),
      traits_(query_traits(index)),
      uploads_(stream_),
      fault_slot_(new_zeroed<FaultSlot>(stream_)),
      // Apart: allocated and zeroed as one block, they slow some short kernels measurably, for no known
      // reason.
      counters_{new_zeroed<unsigned long long>(stream_), new_zeroed<unsigned>(stream_, kArrivalCounters)} {
  void* pinned = nullptr;
  check_cuda(cudaMallocHost(&pinned, sizeof(Fetched)), "start the GPU");
  fetched_ = static_cast<Fetched*>(pinned);
}

void GpuRuntime::make_current() { check_cuda(cudaSetDevice(index_), "select the GPU"); }

void GpuRuntime::run_guest(const std::function<void()>& work) {
  const DeviceGuard guard(context_);
  const RelaxedCapture relaxed;
  if (guests_.has_fault() && !is_capturing(stream())) guests_.throw_any_fault();
  work();
}

void GpuRuntime::order_streams(cudaStream_t waiting, cudaStream_t awaited) {
  const DeviceGuard guard(context_);
  Checks("capture").that(!is_capturing(waiting) && !is_capturing(awaited),
                         "another library's CUDA graph cannot hold work on backreel's own stream");
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  const std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> owner(event, cudaEventDestroy);
  check_cuda(cudaEventRecord(event, awaited), "order two streams");
  check_cuda(cudaStreamWaitEvent(waiting, event, 0), "order two streams");
}

// As with `release`, a failure means that no work is left.
void GpuRuntime::wait_for_all_streams() noexcept {
  const DeviceGuard guard(context_);
  if (cudaDeviceSynchronize() != cudaSuccess) cudaGetLastError();
}

FaultSlot* GpuRuntime::fault_slot() {
  return Guest::on(allocator()) != nullptr ? guests_.fault_slot() : fault_slot_;
}

Counters GpuRuntime::counters() {
  Guest* guest = Guest::on(allocator());
  return guest != nullptr ? guests_.counters(*guest) : counters_;
}

cudaStream_t GpuRuntime::stream() {
  if (const Guest* guest = Guest::on(allocator())) return guest->stream();
  if (capturing != this) return stream_;
  note_launch();
  return capture_stream_;
}

std::unique_ptr<Event> GpuRuntime::now() {
  const StreamAccess access(*this);
  return std::make_unique<CudaEvent>(context_, stream());
}

void* GpuRuntime::acquire(size_t bytes) {
  const DeviceGuard guard(context_);
  void* block = nullptr;
  const cudaError_t status = cudaMalloc(&block, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  check_cuda(status, "allocate");
  return block;
}

// It fails only on a broken GPU or after the program's end, when the memory is gone anyway.
void GpuRuntime::release(void* block) noexcept {
  const DeviceGuard guard(context_);
  if (cudaFree(block) != cudaSuccess) cudaGetLastError();
}

void GpuRuntime::poison(void* block, size_t bytes) {
  const StreamAccess access(*this);
  const DeviceGuard guard(context_);
  check_cuda(cudaMemsetAsync(block, 0xff, bytes, stream()), "poison a buffer");
}

void GpuRuntime::upload(void* destination, const void* host, size_t bytes) {
  const DeviceGuard guard(context_);
  if (const Guest* guest = Guest::on(allocator())) {
    return GuestStreams::upload(*guest, destination, host, bytes);
  }
  uploads_.upload(destination, host, bytes);
}

// A copy to pageable memory waits for the GPU, and the fault slot's would then be a second round trip. So a
// small one goes through pinned memory.
void GpuRuntime::download(void* host, const void* source, size_t bytes) {
  if (bytes <= sizeof(Fetched::download)) return fetch_and_wait(host, source, bytes);
  const DeviceGuard guard(context_);
  check_cuda(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, stream()), "copy from the GPU");
  synchronize();
}

void GpuRuntime::synchronize() { fetch_and_wait(nullptr, nullptr, 0); }

void GpuRuntime::fetch_and_wait(void* host, const void* source, size_t bytes) {
  const StreamAccess access(*this);
  const DeviceGuard guard(context_);
  const std::scoped_lock lock(fetched_mutex_);
  auto& [slot, download] = *fetched_;
  if (bytes > 0) {
    check_cuda(cudaMemcpyAsync(download.data(), source, bytes, cudaMemcpyDeviceToHost, stream()),
               "copy from the GPU");
  }
  check_cuda(cudaMemcpyAsync(&slot, fault_slot_, sizeof(FaultSlot), cudaMemcpyDeviceToHost, stream()),
             "finish the GPU's work");
  check_cuda(cudaStreamSynchronize(stream()), "finish the GPU's work");
  std::copy_n(download.data(), bytes, static_cast<std::byte*>(host));
  if (slot.taken == 0) return guests_.throw_any_fault();
  check_cuda(cudaMemsetAsync(fault_slot_, 0, sizeof(FaultSlot), stream_), "clear a fault");
  throw_fault(slot.fault);
}

bool GpuRuntime::can_reach(const void* address) {
  const DeviceGuard guard(context_);
  cudaPointerAttributes found{};
  check_cuda(cudaPointerGetAttributes(&found, address), "look up a pointer");
  // Some machines reach plain host memory too, but there it would be a mistake that is merely slow.
  if (found.type == cudaMemoryTypeUnregistered) return false;
  return found.devicePointer == address && (found.type != cudaMemoryTypeDevice || found.device == index_);
}

const GpuTraits& traits_of(Gpu device) { return GpuRuntime::of(device).traits(); }
cudaStream_t stream_of(Gpu device) { return GpuRuntime::of(device).stream(); }
CachingAllocator& allocator_of(Gpu device) { return GpuRuntime::of(device).allocator(); }
Counters counters_of(Gpu device) { return GpuRuntime::of(device).counters(); }

}  // namespace gpu

Runtime& gpu_runtime(Gpu gpu) { return gpu::GpuRuntime::of(gpu); }

}  // namespace backreel::detail
