#include "cuda/primitives/sm90/tensor_map.h"

#include <backreel/error.h>

#include <cuda.h>

#include "core/util/message.h"
#include "cuda/runtime/driver.h"

namespace backreel::detail::gpu {
namespace {

CUtensorMapDataType element_type(DType dtype, Rounding rounding) {
  if (dtype != f32) return CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return rounding == Rounding::to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
}

// The first axis has no stride, and the others' are in bytes.
TensorMap encode(const void* data, DType dtype, Rounding rounding, const std::array<int64_t, 4>& sizes,
                 const std::array<int64_t, 3>& strides) {
  static auto* const encoder = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto side = static_cast<uint32_t>(kBoxLineBytes / element_size(dtype));
  const std::array<uint32_t, 4> box{side, side, 1, 1};
  const std::array<uint32_t, 4> steps{1, 1, 1, 1};
  TensorMap map;
  const CUresult status = encoder(&map, element_type(dtype, rounding), sizes.size(), const_cast<void*>(data),
                                  reinterpret_cast<const cuuint64_t*>(sizes.data()),
                                  reinterpret_cast<const cuuint64_t*>(strides.data()), box.data(),
                                  steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error(message("the CUDA driver refused a tensor map, with error ", status));
  }
  return map;
}

}  // namespace

TensorMap map_of_batch(const Matrices& matrices, DType dtype, int64_t count, int64_t lines, int64_t length,
                       Rounding rounding) {
  const auto bytes = static_cast<int64_t>(element_size(dtype));
  return encode(matrices.data, dtype, rounding, {length, lines, count, 1},
                {matrices.leading_stride * bytes, matrices.batch_stride * bytes, 0});
}

TensorMap ragged_map(const Matrices& matrix, DType dtype, int64_t length, Rounding rounding) {
  constexpr int64_t kWrapsAround = int64_t{1} << 34;  // 2^64 over kRaggedLines.
  const int64_t stride = matrix.leading_stride * static_cast<int64_t>(element_size(dtype));
  return encode(matrix.data, dtype, rounding, {length, kRaggedLines, kRaggedLines + 1, kRaggedLines + 1},
                {stride, stride, kWrapsAround - stride});
}

}  // namespace backreel::detail::gpu
