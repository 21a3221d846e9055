#include <backreel/error.h>

#include <cublasLt.h>
#include <cublas_v2.h>

#include <algorithm>
#include <array>
#include <bit>
#include <mutex>

#include "core/util/message.h"
#include "cuda/gemm/launchers.h"
#include "cuda/runtime/gpu_runtime.h"
#include "cuda/runtime/per_gpu.h"
#include "cuda/runtime/status.h"
#include "ops/common/kernel_override.h"

// cuBLAS is column-major, so it is asked for the transpose of the result: b^T a^T. Its workspace comes from
// our allocator, where a captured graph can own it.
namespace backreel::detail::gpu {
namespace {

constexpr size_t kMaxWorkspaceBytes = size_t{32} << 20U;

void check_cublas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const std::string text = message("matmul: cuBLAS failed: ", cublasGetStatusString(status));
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw OutOfMemory(text);
  throw Error(text);
}

template <class Handle>
Handle create_handle(Gpu device, cublasStatus_t (*create)(Handle*)) {
  Handle handle = nullptr;
  if (create(&handle) != CUBLAS_STATUS_SUCCESS) {
    allocator_of(device).empty_cache();
    check_cublas(create(&handle));
  }
  return handle;
}

cudaDataType cuda_type(DType dtype) {
  switch (dtype) {
    case f16: return CUDA_R_16F;
    case bf16: return CUDA_R_16BF;
    case f32: return CUDA_R_32F;
    default: return CUDA_R_64F;
  }
}

cublasComputeType_t compute_type(DType dtype) {
  return dtype == f64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
}

cublasOperation_t operation(const Matrices& operand) {
  return operand.column_major ? CUBLAS_OP_T : CUBLAS_OP_N;
}

// 0 or 1, in the type that `dtype` is accumulated in.
const void* alpha_or_beta(DType dtype, bool is_one) {
  static constexpr std::array<double, 2> kDoubles{0, 1};
  static constexpr std::array<float, 2> kFloats{0, 1};
  const size_t which = is_one ? 1 : 0;
  return dtype == f64 ? static_cast<const void*>(&kDoubles[which]) : &kFloats[which];
}

// One GEMM as cuBLASLt wants it described. That library alone can take the addend from another buffer.
class LtMatmul {
 public:
  explicit LtMatmul(const MatmulParams& params)
      : params_(params), addend_(params.addend != nullptr ? params.addend : params.out) {
    const DType dtype = params.dtype;
    check_cublas(cublasLtMatmulDescInit(&matmul_, compute_type(dtype), cuda_type(dtype == f64 ? f64 : f32)));
    set(cublasLtMatmulDescSetAttribute, matmul_, CUBLASLT_MATMUL_DESC_TRANSA, operation(params.b));
    set(cublasLtMatmulDescSetAttribute, matmul_, CUBLASLT_MATMUL_DESC_TRANSB, operation(params.a));

    check_cublas(cublasLtMatmulPreferenceInit(&preference_));
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kMaxWorkspaceBytes});
    // The other schemes round partial sums to 16 bits.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});

    const Matrices out{params.out, params.m * params.n, params.n, false};
    describe(b_, params.b, dtype, params.k, params.n);
    describe(a_, params.a, dtype, params.m, params.k);
    describe(out_, out, params.out_dtype, params.m, params.n);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(params.b.data, params.b, dtype));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(params.a.data, params.a, dtype));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(addend_, out, params.out_dtype));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(params.out, out, params.out_dtype));
  }

  // False if it has no kernel for the GEMM.
  bool run(Gpu device, cudaStream_t stream) {
    cublasLtHandle_t handle = once_per_gpu(
        device, [device] { return new cublasLtHandle_t(create_handle(device, cublasLtCreate)); });
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(handle, &matmul_, &b_, &a_, &out_, &out_,
                                                                 &preference_, 1, &best, &found);
    // The older interface may sum in another order, and the bits must not depend on free memory.
    if (status == CUBLAS_STATUS_ALLOC_FAILED) check_cublas(status);
    if (status != CUBLAS_STATUS_SUCCESS || found == 0) return false;
    const Scratch<std::byte> workspace(device, static_cast<int64_t>(best.workspaceSize));
    check_cublas(cublasLtMatmul(handle, &matmul_, alpha_or_beta(params_.dtype, true), params_.b.data, &b_,
                                params_.a.data, &a_, alpha_or_beta(params_.dtype, params_.addend != nullptr),
                                addend_, &out_, params_.out, &out_, &best.algo, workspace.data(),
                                best.workspaceSize, stream));
    return true;
  }

 private:
  static void set(auto setter, auto& descriptor, auto attribute, auto value) {
    check_cublas(setter(&descriptor, attribute, &value, sizeof(value)));
  }
  void prefer(cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    set(cublasLtMatmulPreferenceSetAttribute, preference_, attribute, value);
  }

  void describe(cublasLtMatrixLayoutOpaque_t& layout, const Matrices& matrices, DType dtype, int64_t rows,
                int64_t columns) const {
    const auto [along, across] = matrices.column_major ? std::pair{rows, columns} : std::pair{columns, rows};
    check_cublas(cublasLtMatrixLayoutInit(&layout, cuda_type(dtype), along, across, matrices.leading_stride));
    if (params_.batch == 1) return;
    const auto setter = cublasLtMatrixLayoutSetAttribute;
    set(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(params_.batch));
    set(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrices.batch_stride);
  }

  // The alignment common to all rows, or columns.
  static uint32_t alignment(const void* data, const Matrices& layout, DType dtype) {
    constexpr uint64_t kMax = 256;
    const uint64_t strides =
        static_cast<uint64_t>(layout.leading_stride | layout.batch_stride) * element_size(dtype);
    return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(data) | strides | kMax);
  }

  const MatmulParams& params_;
  const void* addend_;
  cublasLtMatmulDescOpaque_t matmul_{};
  cublasLtMatmulPreferenceOpaque_t preference_{};
  cublasLtMatrixLayoutOpaque_t a_{}, b_{}, out_{};
};

// The older interface cuts up GEMMs of any size.
void legacy_gemm(Gpu device, cudaStream_t stream, const MatmulParams& params) {
  struct Cublas {
    cublasHandle_t handle;
    std::mutex mutex = {};
  };
  Cublas& cublas = once_per_gpu(device, [device] { return new Cublas{create_handle(device, cublasCreate)}; });
  const auto& [dtype, out_dtype, a, b, addend, out, batch, m, n, k] = params;
  if (addend != nullptr && addend != out) {
    check_cuda(cudaMemcpyAsync(out, addend, batch * m * n * element_size(out_dtype), cudaMemcpyDeviceToDevice,
                               stream),
               "copy on the GPU");
  }
  const Scratch<std::byte> workspace(device, kMaxWorkspaceBytes);
  const std::scoped_lock lock(cublas.mutex);
  check_cublas(cublasSetStream(cublas.handle, stream));
  check_cublas(cublasSetWorkspace(cublas.handle, workspace.data(), kMaxWorkspaceBytes));
  check_cublas(cublasSetMathMode(cublas.handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  check_cublas(cublasGemmStridedBatchedEx_64(
      cublas.handle, operation(b), operation(a), n, m, k, alpha_or_beta(dtype, true),  //
      b.data, cuda_type(dtype), b.leading_stride, b.batch_stride,                      //
      a.data, cuda_type(dtype), a.leading_stride, a.batch_stride,                      //
      alpha_or_beta(dtype, addend != nullptr), out, cuda_type(out_dtype), n, m * n, batch,
      compute_type(dtype), CUBLAS_GEMM_DEFAULT));
}

}  // namespace

void launch_cublas_gemm(Gpu device, const MatmulParams& params) {
  cudaStream_t stream = stream_of(device);
  constexpr int64_t kMaxSide = int64_t{1} << 30;
  constexpr int64_t kMaxBatch = 65535;
  const int64_t longest =
      std::max({params.m, params.n, params.k, params.a.leading_stride, params.b.leading_stride});
  const bool fits_lt = longest <= kMaxSide && params.batch <= kMaxBatch;
  if (fits_lt && may_take_tuned_kernel() && LtMatmul(params).run(device, stream)) return;
  legacy_gemm(device, stream, params);
}

}  // namespace backreel::detail::gpu
