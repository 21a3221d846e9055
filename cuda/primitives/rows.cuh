#pragma once

#include "cuda/primitives/thread_group.cuh"
#include "ops/common/row_params.h"

// The GPU kernel of RowParams. A thread group, from one lane to a block, takes a row at a time in a
// grid-stride loop; rows_plan.h chooses its size. Each op instantiates the kernel in its own folder.
namespace backreel::detail {

static_assert(kMatrixAlignment % gpu::kPackBytes == 0);
namespace gpu::rows {

template <class Group, class Function, bool SumsColumns>
__global__ void __launch_bounds__(Group::kMaxThreads, Group::kMinBlocks)
    group_per_row(const __grid_constant__ Function function, int64_t rows, int64_t width, int group_size,
                  Wide<typename Function::Element>* partial_sums) {
  pdl_sync();
  Group group(width, group_size, SumsColumns ? partial_sums : nullptr);
  const int size_bits = __ffs(group_size) - 1;
  const int64_t groups = (int64_t{gridDim.x} * blockDim.x) >> size_bits;
  // In reverse, for the reason given at reversed_thread_index.
#pragma unroll 1
  for (int64_t row = thread_index() >> size_bits; row < rows; row += groups) function(group, rows - 1 - row);
  if constexpr (SumsColumns) group.store_column_sums();
}

template <class Function, bool SumsColumns>
auto kernel_for(Plan::Access access) {
  using T = typename Function::Element;
  if constexpr (sizeof(T) < 8) {
    if (access == Plan::Access::register_pack) {
      return group_per_row<RegisterGroup<T, 1>, Function, SumsColumns>;
    }
    if (access == Plan::Access::register_packs) {
      return group_per_row<RegisterGroup<T, kRegisterPacks>, Function, SumsColumns>;
    }
    if (access == Plan::Access::streamed_packs) {
      return group_per_row<StreamingGroup<T, Pack<T>::kCount>, Function, SumsColumns>;
    }
  }
  return group_per_row<StreamingGroup<T, 1>, Function, SumsColumns>;
}

}  // namespace gpu::rows

template <class Functor>
void RowParams<Functor>::run(Gpu device) const {
  using namespace gpu;
  visit([&]<class Typed>(const Typed& function) {
    using T = typename Typed::Element;
    const bool sums_columns = column_sums().out != nullptr;
    const auto plan = rows::Plan::of(rows, width, sizeof(T), sums_columns);
    const Scratch<Wide<T>> partial_sums(device, sums_columns ? plan.partial_rows() * width : 0);
    launch_grid(device, {.blocks = plan.blocks, .threads = plan.threads, .pdl = true},
                rows::kernel_for<Typed, SumsColumns<Functor>>(plan.access), function, rows, width,
                plan.group_size, partial_sums.data());
    if (sums_columns) reduce_partials(device, dtype_of<Wide<T>>(), partial_sums.data(), plan.partial_rows());
  });
}

}  // namespace backreel::detail
