#include "hopper_job.h"

#include "gpu_runtime.h"

namespace backreel::detail::gpu::hopper {

Job::Job(Gpu device, const GmmProducts& products)
    : groups(products.either().groups),
      clusters(std::max(GpuRuntime::of(device).multiprocessors() / kClusterBlocks, 1)),
      schedule(products, clusters),
      ticket_counter(GpuRuntime::of(device).ticket_counter()),
      has_rows(products.by_rows != nullptr),
      has_depth(products.by_depth != nullptr) {
  const DType dtype = products.either().dtype;
  const auto ragged_input = [dtype](const Matrices& matrix, int64_t length) {
    return ragged_map(matrix, dtype, length, Rounding::to_tf32);
  };
  const auto output = [](const GmmKernel& product) {
    return ragged_map(product.out_matrices(), product.out_dtype, product.n, Rounding::none);
  };
  if (has_rows) {
    const GmmKernel& product = *products.by_rows;
    const Matrices& b = product.b;
    group_step = b.batch_stride == 0 ? 0 : 1;
    by_rows = {.a = ragged_input(product.a, product.k),
               .b = map_of_batch(b, dtype, group_step == 0 ? 1 : groups.count,
                                 b.column_major ? product.n : product.k,
                                 b.column_major ? product.k : product.n, Rounding::to_tf32),
               .out = output(product)};
  }
  if (has_depth) {
    const GmmKernel& product = *products.by_depth;
    depth_out_is_f32 = product.out_dtype == f32;
    by_depth = {.a = ragged_input(product.a, product.m),
                .b = ragged_input(product.b, product.n),
                .out = output(product)};
  }
}

}  // namespace backreel::detail::gpu::hopper
