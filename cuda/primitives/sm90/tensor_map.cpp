#include "cuda/primitives/sm90/tensor_map.h"

#include <backreel/error.h>

#include "core/util/message.h"
#include "cuda/runtime/driver.h"

namespace backreel::detail::gpu {
namespace {

int64_t in_bytes(const TmaBox& box, int64_t elements) { return elements * (kSwizzleBytes / box.columns); }

// The first axis has no stride, and the others' are in bytes.
CUtensorMap encode(const TmaBox& box, const void* data, const std::array<int64_t, 4>& sizes,
                   const std::array<int64_t, 3>& strides) {
  static auto* const encoder = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const std::array<uint32_t, 4> box_sizes{box.columns, box.rows, 1, 1};
  const std::array<uint32_t, 4> steps{1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encoder(&map, box.type, sizes.size(), const_cast<void*>(data),
                                  reinterpret_cast<const cuuint64_t*>(sizes.data()),
                                  reinterpret_cast<const cuuint64_t*>(strides.data()), box_sizes.data(),
                                  steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error(message("the CUDA driver refused a tensor map, with error ", status));
  }
  return map;
}

}  // namespace

CUtensorMap make_tensor_map(const TmaBox& box, const TmaTensor& tensor) {
  return encode(box, tensor.data, {tensor.columns, tensor.rows, tensor.count, 1},
                {in_bytes(box, tensor.row_stride), in_bytes(box, tensor.batch_stride), 0});
}

CUtensorMap make_ragged_map(const TmaBox& box, const void* data, int64_t columns, int64_t row_stride) {
  constexpr int64_t kWrapsAround = int64_t{1} << 34;  // 2^64 over kRaggedRows.
  const int64_t stride = in_bytes(box, row_stride);
  return encode(box, data, {columns, kRaggedRows, kRaggedRows + 1, kRaggedRows + 1},
                {stride, stride, kWrapsAround - stride});
}

}  // namespace backreel::detail::gpu
