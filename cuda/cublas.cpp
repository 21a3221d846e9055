#include <backreel/error.h>

#include <cublas_v2.h>

#include <mutex>

#include "gpu_runtime.h"
#include "matmul_kernel.h"
#include "message.h"
#include "per_gpu.h"

namespace backreel::detail {
namespace {

using namespace gpu;

void check_cublas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const std::string text = message("matmul: cuBLAS failed: ", cublasGetStatusString(status));
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw OutOfMemory(text);
  throw Error(text);
}

struct Cublas {
  explicit Cublas(GpuRuntime& runtime) {
    cudaStream_t stream = runtime.stream();
    if (cublasCreate(&handle) != CUBLAS_STATUS_SUCCESS) {
      runtime.allocator().empty_cache();
      check_cublas(cublasCreate(&handle));
    }
    check_cublas(cublasSetStream(handle, stream));
    // Otherwise cuBLAS may round partial sums to 16 bits.
    check_cublas(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }

  cublasHandle_t handle = nullptr;
  std::mutex mutex;  // One product may be several kernels that share the handle's workspace.
};

cudaDataType cuda_type(DType dtype) {
  switch (dtype) {
    case f16: return CUDA_R_16F;
    case bf16: return CUDA_R_16BF;
    case f32: return CUDA_R_32F;
    default: return CUDA_R_64F;
  }
}

cublasOperation_t operation(const Matrices& operand) {
  return operand.column_major ? CUBLAS_OP_T : CUBLAS_OP_N;
}

// cuBLAS is column-major, so it is asked for the transpose of the result: b^T a^T.
template <class Sum>
void multiply(cublasHandle_t handle, const MatmulKernel& kernel, cublasComputeType_t compute) {
  const auto& [dtype, out_dtype, a, b, out, batch, m, n, k] = kernel;
  const cudaDataType type = cuda_type(dtype);
  const Sum one = 1;
  const Sum zero = 0;
  check_cublas(cublasGemmStridedBatchedEx_64(handle, operation(b), operation(a), n, m, k, &one,  //
                                             b.data, type, b.leading_stride, b.batch_stride,     //
                                             a.data, type, a.leading_stride, a.batch_stride,     //
                                             &zero, out, cuda_type(out_dtype), n, m * n, batch, compute,
                                             CUBLAS_GEMM_DEFAULT));
}

}  // namespace

void MatmulKernel::run(Gpu device) const {
  GpuRuntime& runtime = GpuRuntime::of(device);
  Cublas& cublas = once_per_gpu(device, [&runtime] { return new Cublas(runtime); });
  runtime.stream();
  const std::scoped_lock lock(cublas.mutex);
  if (dtype == f64) {
    multiply<double>(cublas.handle, *this, CUBLAS_COMPUTE_64F);
  } else {
    multiply<float>(cublas.handle, *this, CUBLAS_COMPUTE_32F);
  }
}

}  // namespace backreel::detail
