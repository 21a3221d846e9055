#include <backreel/creation.h>

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include <stdexcept>

#include "bench/harness/machines/gpu_traffic.h"
#include "bench/harness/machines/machine.h"

namespace bench {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLAS: ") + cublasGetStatusString(status));
}

using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;
using Cublas = std::unique_ptr<cublasContext, decltype(&cublasDestroy)>;

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event));
  return {event, cudaEventDestroy};
}

Cublas make_cublas(cudaStream_t stream) {
  cublasHandle_t handle = nullptr;
  check(cublasCreate(&handle));
  Cublas cublas(handle, cublasDestroy);
  check(cublasSetStream(handle, stream));
  return cublas;
}

cudaDataType element_type(br::DType dtype) {
  if (dtype == br::f32) return CUDA_R_32F;
  return dtype == br::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

// The transpose of a matrix, in the terms of column-major cuBLAS.
struct Transposed {
  explicit Transposed(const br::Tensor& matrix)
      : data(matrix.raw_data()),
        type(element_type(matrix.dtype())),
        operation(matrix.is_contiguous() ? CUBLAS_OP_N : CUBLAS_OP_T),
        stride(matrix.size(matrix.is_contiguous() ? 1 : 0)) {}

  void* data;
  cudaDataType type;
  cublasOperation_t operation;
  std::int64_t stride;
};

class GpuMachine : public Machine {
 public:
  explicit GpuMachine(br::Device device)
      : Machine(device),
        stream_(br::cuda_stream(device)),
        l2_flush_buffer_(br::empty({std::int64_t{256} << 20}, {.dtype = br::u8, .device = device})),
        start_(make_event()),
        stop_(make_event()),
        cublas_(make_cublas(stream_)) {}

  std::string hardware() const override {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device().index()));
    return properties.name;
  }

  // The flush empties the L2 cache, and keeps the GPU busy while the host queues the call.
  double time(const std::function<void()>& call) override {
    check(cudaMemsetAsync(l2_flush_buffer_.raw_data(), 0, l2_flush_buffer_.numel(), stream_));
    check(cudaEventRecord(start_.get(), stream_));
    call();
    check(cudaEventRecord(stop_.get(), stream_));
    br::synchronize(device());
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()));
    return 1000.0 * milliseconds;
  }

  // A row-major result is the column-major product of the transposes, in the other order.
  br::Tensor gemm(const Gemm& problem) override {
    const std::int64_t m = problem.a.size(0);
    const std::int64_t k = problem.a.size(1);
    const std::int64_t n = problem.b.size(1);
    br::Tensor out = br::empty({m, n}, {.dtype = problem.out_dtype, .device = device()});
    const Transposed first(problem.b);
    const Transposed second(problem.a);
    const bool tf32 = problem.allow_tf32 && problem.a.dtype() == br::f32;
    const float one = 1;
    const float zero = 0;
    check(cublasGemmEx_64(cublas_.get(), first.operation, second.operation, n, m, k, &one,  //
                          first.data, first.type, first.stride,                             //
                          second.data, second.type, second.stride,                          //
                          &zero, out.raw_data(), element_type(out.dtype()), n,
                          tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    return out;
  }

  void copy(const br::Tensor& source, const br::Tensor& destination) override {
    check(cudaMemcpyAsync(destination.raw_data(), source.raw_data(), bytes_of(source).size(),
                          cudaMemcpyDeviceToDevice, stream_));
  }

  void read_write(const Traffic& traffic) override {
    check(launch_traffic(bytes_of(traffic.read), bytes_of(traffic.also_read), bytes_of(traffic.written),
                         stream_));
  }

 private:
  cudaStream_t stream_;  // First, because asking for it makes its GPU the current one.
  br::Tensor l2_flush_buffer_;
  Event start_, stop_;
  Cublas cublas_;
};

}  // namespace

std::unique_ptr<Machine> gpu_machine(br::Device device) { return std::make_unique<GpuMachine>(device); }

}  // namespace bench
