#include "cuda/gemm/sm90/params.h"

#include "core/kernels/visit_dtype.h"
#include "cuda/runtime/gpu.h"

namespace backreel::detail::gpu::gemm_sm90 {
namespace {

// More than this would hold up the first tiles' own loads.
constexpr int64_t kPrefetchBytes = 2 << 20;

TmaBox box_of(DType dtype, Rounding rounding) {
  TmaBox box{};
  visit_among<BFloat16, Half, float>(dtype, [&]<class T>() { box = Box<T>::box(rounding); });
  return box;
}

}  // namespace

Params::Params(Gpu device, const GmmLaunch& launch)
    : groups(launch.primary().groups),
      clusters(std::max(traits_of(device).multiprocessors / kClusterBlocks, 1)),
      schedule(launch, clusters),
      tile_counter(counters_of(device).tiles),
      has_m_grouped(launch.m_grouped != nullptr),
      has_k_grouped(launch.k_grouped != nullptr) {
  const DType dtype = launch.primary().dtype;
  const TmaBox box = box_of(dtype, Rounding::to_tf32);
  const auto ragged_input = [&](const Matrices& matrix, int64_t columns) {
    return make_ragged_map(box, matrix.data, columns, matrix.leading_stride);
  };
  const auto output = [](const GmmParams& gemm) {
    return make_ragged_map(box_of(gemm.out_dtype, Rounding::none), gemm.out, gemm.n, gemm.n);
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
                 .b = make_tensor_map(box, {.data = b.data,
                                            .rows = b.column_major ? gemm.n : gemm.k,
                                            .columns = b.column_major ? gemm.k : gemm.n,
                                            .row_stride = b.leading_stride,
                                            .count = b_batch_step == 0 ? 1 : groups.count,
                                            .batch_stride = b.batch_stride}),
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
