#include "cuda/gemm/sm90/params.h"

#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/multiprocessors.h"
#include "cuda/runtime/gpu.h"

namespace backreel::detail::gpu::gemm_sm90 {
namespace {

// More than this would hold up the first tiles' own loads.
constexpr int64_t kPrefetchBytes = 2 << 20;

}  // namespace

TmaBox box_of(DType dtype, Rounding rounding) {
  TmaBox box{};
  visit_among<BFloat16, Half, float>(dtype, [&]<class T>() { box = Box<T>::box(rounding); });
  return box;
}

CUtensorMap map_of_matrices(const TmaBox& box, const Matrices& matrices, int64_t count, int64_t k,
                            int64_t n) {
  return make_tensor_map(box, {.data = matrices.data,
                               .rows = matrices.column_major ? n : k,
                               .columns = matrices.column_major ? k : n,
                               .row_stride = matrices.leading_stride,
                               .count = matrices.batch_stride == 0 ? 1 : count,
                               .batch_stride = matrices.batch_stride});
}

Persistent::Persistent(Gpu device, const Groups& divided)
    : groups(divided),
      clusters(std::max(planned_multiprocessors(device) / kClusterBlocks, 1)),
      tile_counter(counters_of(device).tiles) {}

Params::Params(Gpu device, const GmmLaunch& launch)
    : Persistent(device, launch.primary().groups),
      schedule(launch, clusters),
      has_m_grouped(launch.m_grouped != nullptr),
      has_k_grouped(launch.k_grouped != nullptr) {
  const DType dtype = launch.primary().dtype;
  const TmaBox box = box_of(dtype, launch.primary().allow_tf32 ? Rounding::to_tf32 : Rounding::none);
  const auto ragged_input = [&](const Matrices& matrix, int64_t columns) {
    return make_ragged_map(box, matrix.data, columns, matrix.leading_stride);
  };
  const auto output = [](const GmmParams& gemm) {
    return make_ragged_map(box_of(gemm.out_dtype), gemm.out, gemm.n, gemm.n);
  };
  const auto range = [&](const Matrices& input, int64_t elements) {
    const int64_t bytes = std::min(elements * static_cast<int64_t>(element_size(dtype)), kPrefetchBytes);
    const int64_t lines = bytes / kSwizzleBytes / clusters / kClusterBlocks;
    return PrefetchRange{static_cast<const std::byte*>(input.data), static_cast<int>(lines * kSwizzleBytes)};
  };
  if (has_m_grouped) {
    const GmmParams& gemm = *launch.m_grouped;
    const Matrices& b = gemm.b;
    b_batch_step = b.batch_stride == 0 ? 0 : 1;
    const int64_t disjoint_matrices = b.batch_stride >= gemm.k * gemm.n ? groups.count : 1;
    m_grouped = {.a = ragged_input(gemm.a, gemm.k),
                 .b = map_of_matrices(box, b, groups.count, gemm.k, gemm.n),
                 .out = output(gemm),
                 .a_prefetch = range(gemm.a, groups.rows * gemm.k),
                 .b_prefetch = range(b, disjoint_matrices * gemm.k * gemm.n)};
  }
  if (has_k_grouped) {
    const GmmParams& gemm = *launch.k_grouped;
    k_grouped_out_is_f32 = gemm.out_dtype == f32;
    k_grouped = {.a = ragged_input(gemm.a, gemm.m),
                 .b = ragged_input(gemm.b, gemm.n),
                 .out = output(gemm),
                 .a_prefetch = range(gemm.a, groups.rows * gemm.m),
                 .b_prefetch = range(gemm.b, groups.rows * gemm.n)};
  }
}

}  // namespace backreel::detail::gpu::gemm_sm90
