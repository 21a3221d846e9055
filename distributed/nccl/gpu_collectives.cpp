#include <backreel/elementwise.h>

#include <nccl.h>

#include <bit>
#include <cstdlib>
#include <limits>

#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "cuda/runtime/status.h"
#include "distributed/flat.h"
#include "distributed/gpus.h"

namespace backreel::detail {
namespace {

using gpu::check_cuda;

// It bounds the memory for widened values.
constexpr size_t kChunkBytes = size_t{256} << 20U;

// `action` completes "could not ...".
void check_nccl(ncclResult_t status, const char* action) {
  if (status == ncclSuccess) return;
  Checks("NCCL").fail("could not ", action, ": ", ncclGetErrorString(status), ". ",
                      ncclGetLastError(nullptr));
}

// NCCL has no i16, and would round a 16-bit float at each rank.
constexpr DType wire_dtype(DType dtype) {
  if (dtype == f16 || dtype == bf16) return f32;
  if (dtype == i16) return i32;
  return dtype == boolean ? u8 : dtype;
}

ncclDataType_t nccl_type(DType dtype) {
  switch (dtype) {
    case i8: return ncclInt8;
    case i32: return ncclInt32;
    case i64: return ncclInt64;
    case f16: return ncclFloat16;
    case bf16: return ncclBfloat16;
    case f32: return ncclFloat32;
    case f64: return ncclFloat64;
    default: return ncclUint8;
  }
}

// All calls go to a side stream, which forks from the device's stream and joins it again, so a graph capture
// includes them. Like a runtime, it is never destroyed.
class GpuCollectives final : public Collectives {
 public:
  GpuCollectives(Device device, const RankInfo& info, const ncclUniqueId& id)
      : device_(device), ranks_(info.size) {
    const DeviceGuard guard(gpu_context(Gpu{device.index()}));
    // Every rank waits for the slowest, so NCCL's few blocks should not queue behind a kernel's many.
    int top_priority = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(nullptr, &top_priority), "create a stream");
    check_cuda(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, top_priority),
               "create a stream");
    check_cuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
    check_nccl(ncclCommInitRank(&comm_, info.size, id, info.rank), "connect the GPUs");
  }

  void broadcast(const Tensor& tensor, int root) override {
    start([&] {
      return ncclBroadcast(tensor.raw_data(), tensor.raw_data(), byte_count(tensor), ncclUint8, root, comm_,
                           stream_);
    });
    wait();
  }

  void all_gather(const Tensor& all, const Tensor& own) override {
    start([&] {
      return ncclAllGather(own.raw_data(), all.raw_data(), byte_count(own), ncclUint8, comm_, stream_);
    });
    wait();
  }

  void all_reduce(const Tensor& tensor, ReduceOp op) override {
    for (const Tensor& chunk : chunks_of(tensor, kChunkBytes)) {
      const Tensor result = reduced(dense(chunk, wire_dtype(chunk.dtype())), op);
      if (result.raw_data() != chunk.raw_data()) wrap_into(chunk, result);
    }
  }

  // An NCCL group is one kernel, so no gradient need be copied into a flat bucket.
  void start_all_reduce(const Tensors& tensors) override { start_reductions(tensors, ncclSum); }

  void wait() override {
    if (std::exchange(is_forked_, false)) {
      const Submission submission(device_);
      stream_wait(runtime(device_).stream(), stream_);
    }
    in_use_.clear();
  }

 private:
  // May overwrite the values.
  Tensor reduced(const Tensor& values, ReduceOp op) {
    const auto reduce = [this](const Tensor& tensor, ncclRedOp_t how) {
      start_reductions({tensor}, how);
      wait();
      return tensor;
    };
    if (op == ReduceOp::sum) return reduce(values, ncclSum);
    // NCCL's mean would round each rank's term.
    if (op == ReduceOp::mean) return reduce(values, ncclSum) / static_cast<double>(ranks_);
    const ncclRedOp_t extreme = op == ReduceOp::min ? ncclMin : ncclMax;
    if (!is_floating_point(values.dtype())) return reduce(values, extreme);
    // NCCL's min and max skip NaN.
    const Tensor has_nan = reduce(values != values, ncclMax);  // NOLINT(misc-redundant-expression)
    return where(has_nan, std::numeric_limits<double>::quiet_NaN(), reduce(values, extreme));
  }

  void start_reductions(const Tensors& tensors, ncclRedOp_t how) {
    // Their memory must not be used again before the streams have joined.
    in_use_.insert(in_use_.end(), tensors.begin(), tensors.end());
    start([&] {
      ncclResult_t status = ncclGroupStart();
      for (const Tensor& tensor : tensors) {
        if (status != ncclSuccess) break;
        status = ncclAllReduce(tensor.raw_data(), tensor.raw_data(), tensor.numel(),
                               nccl_type(tensor.dtype()), how, comm_, stream_);
      }
      const ncclResult_t end_status = ncclGroupEnd();
      return status != ncclSuccess ? status : end_status;
    });
  }

  void start(const std::function<ncclResult_t()>& call) {
    const Submission submission(device_);
    stream_wait(stream_, runtime(device_).stream());
    is_forked_ = true;
    check_nccl(call(), "send a tensor");
  }

  void stream_wait(cudaStream_t waiting, cudaStream_t awaited) {
    check_cuda(cudaEventRecord(event_, awaited), "order two streams");
    check_cuda(cudaStreamWaitEvent(waiting, event_, 0), "order two streams");
  }

  Device device_;
  int ranks_;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t event_ = nullptr;
  ncclComm_t comm_ = nullptr;
  bool is_forked_ = false;
  Tensors in_use_;
};

}  // namespace

// NCCL takes ranks with different values of NCCL_HOSTID for different machines, and lets those share a GPU.
std::string gpu_identity(Device gpu) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, gpu.index()), "describe the GPU");
  const char* host = std::getenv("NCCL_HOSTID");
  std::string identity = host != nullptr ? host : "";
  for (const char byte : properties.uuid.bytes) identity += message(' ', static_cast<int>(byte));
  return identity;
}

std::unique_ptr<Collectives> connect_gpus(const Checks& /*check*/, Network& network, Device gpu) {
  // Else NCCL would set up links and buffers at their first use, which may be in a capture.
  for (const char* variable : {"NCCL_RUNTIME_CONNECT", "NCCL_GRAPH_REGISTER"}) setenv(variable, "0", 0);
  // In-switch reduction (NVLS, CollNet) promises no summation order.
  for (const char* variable : {"NCCL_NVLS_ENABLE", "NCCL_COLLNET_ENABLE"}) setenv(variable, "0", 0);

  // Broadcasts rank 0's id through an all-reduce with max: the other ranks pass the minimum.
  std::array<int64_t, sizeof(ncclUniqueId) / sizeof(int64_t)> words{};
  words.fill(std::numeric_limits<int64_t>::min());
  if (network.info().rank == 0) {
    ncclUniqueId id{};
    check_nccl(ncclGetUniqueId(&id), "connect the GPUs");
    words = std::bit_cast<decltype(words)>(id);
  }
  network.all_reduce_max(words);
  return std::make_unique<GpuCollectives>(gpu, network.info(), std::bit_cast<ncclUniqueId>(words));
}

}  // namespace backreel::detail
