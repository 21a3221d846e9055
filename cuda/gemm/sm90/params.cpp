#include "cuda/gemm/sm90/params.h"

#include "cuda/runtime/gpu_runtime.h"

namespace backreel::detail::gpu::hopper {
namespace {

// More than this would hold up the first tiles' own loads.
constexpr int64_t kHeadBytes = 2 << 20;

}  // namespace

Job::Job(Gpu device, const GmmProducts& products)
    : groups(products.either().groups),
      clusters(std::max(GpuRuntime::of(device).traits().multiprocessors / kClusterBlocks, 1)),
      schedule(products, clusters),
      ticket_counter(GpuRuntime::of(device).ticket_counter()),
      has_rows(products.by_rows != nullptr),
      has_depth(products.by_depth != nullptr),
      finish(products.either().finish) {
  const DType dtype = products.either().dtype;
  const auto ragged_input = [dtype](const Matrices& matrix, int64_t length) {
    return ragged_map(matrix, dtype, length, Rounding::to_tf32);
  };
  const auto output = [](const GmmParams& product) {
    return ragged_map(product.out_matrices(), product.out_dtype, product.n, Rounding::none);
  };
  const auto head = [&](const Matrices& input, int64_t elements) {
    const int64_t bytes = std::min(elements * static_cast<int64_t>(element_size(dtype)), kHeadBytes);
    const int64_t lines = bytes / kBoxLineBytes / clusters / kClusterBlocks;
    return OperandHead{static_cast<const std::byte*>(input.data), static_cast<int>(lines * kBoxLineBytes)};
  };
  if (has_rows) {
    const GmmParams& product = *products.by_rows;
    const Matrices& b = product.b;
    group_step = b.batch_stride == 0 ? 0 : 1;
    const int64_t matrix_elements = product.k * product.n;
    const int64_t disjoint_matrices = b.batch_stride >= matrix_elements ? groups.count : 1;
    by_rows = {.a = ragged_input(product.a, product.k),
               .b = map_of_batch(b, dtype, group_step == 0 ? 1 : groups.count,
                                 b.column_major ? product.n : product.k,
                                 b.column_major ? product.k : product.n, Rounding::to_tf32),
               .out = output(product),
               .a_head = head(product.a, groups.rows * product.k),
               .b_head = head(b, disjoint_matrices * matrix_elements)};
  }
  if (has_depth) {
    const GmmParams& product = *products.by_depth;
    depth_out_is_f32 = product.out_dtype == f32;
    by_depth = {.a = ragged_input(product.a, product.m),
                .b = ragged_input(product.b, product.n),
                .out = output(product),
                .a_head = head(product.a, groups.rows * product.m),
                .b_head = head(product.b, groups.rows * product.n)};
  }
}

}  // namespace backreel::detail::gpu::hopper
