#include "cuda/primitives/sm90/tensor_map.h"

#include <backreel/error.h>

#include "core/util/message.h"
#include "cuda/runtime/driver.h"

namespace backreel::detail::gpu {
namespace {

std::array<TmaAxis, 3> ragged_axes(const TmaBox& box, int64_t row_stride) {
  // In bytes, 2^64 over kRaggedRows.
  const int64_t wraps_around = (int64_t{1} << 34) / (kSwizzleBytes / box.columns);
  return {{{kRaggedRows, row_stride, box.rows},
           {kRaggedRows + 1, row_stride},
           {kRaggedRows + 1, wraps_around - row_stride}}};
}

}  // namespace

CUtensorMap make_tensor_map(const TmaBox& box, const void* data, int64_t columns,
                            std::initializer_list<TmaAxis> axes) {
  static auto* const encoder = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  std::array<cuuint64_t, 5> sizes{static_cast<cuuint64_t>(columns)};
  std::array<cuuint64_t, 4> strides{};  // In bytes. The first axis has none.
  std::array<uint32_t, 5> box_sizes{box.columns};
  const std::array<uint32_t, 5> steps{1, 1, 1, 1, 1};
  for (size_t i = 0; const TmaAxis& axis : axes) {
    strides.at(i++) = axis.stride * (kSwizzleBytes / box.columns);
    sizes[i] = axis.size;
    box_sizes[i] = axis.box;
  }
  CUtensorMap map;
  const CUresult status =
      encoder(&map, box.type, 1 + axes.size(), const_cast<void*>(data), sizes.data(), strides.data(),
              box_sizes.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error(message("the CUDA driver refused a tensor map, with error ", status));
  }
  return map;
}

CUtensorMap make_tensor_map(const TmaBox& box, const TmaTensor& tensor) {
  return make_tensor_map(
      box, tensor.data, tensor.columns,
      {{tensor.rows, tensor.row_stride, box.rows}, {tensor.count, tensor.batch_stride}, {1, 0}});
}

CUtensorMap make_ragged_map(const TmaBox& box, const void* data, int64_t columns, int64_t row_stride) {
  const auto [rows, forward, back] = ragged_axes(box, row_stride);
  return make_tensor_map(box, data, columns, {rows, forward, back});
}

CUtensorMap make_ragged_heads_map(const TmaBox& box, const void* data, int64_t heads, int64_t columns) {
  const auto [rows, forward, back] = ragged_axes(box, heads * columns);
  return make_tensor_map(box, data, columns, {{heads, columns}, rows, forward, back});
}

}  // namespace backreel::detail::gpu
