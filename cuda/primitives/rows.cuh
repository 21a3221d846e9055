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
    group_per_row(const __grid_constant__ Function function, int64_t rows, int64_t width, const Plan plan,
                  Wide<typename Function::Element>* partial_sums) {
  // With few rows, the wait for the gain would be much of the time.
  if constexpr (requires { function.functor.gain; }) {
    const int64_t offset = thread_index() * kCacheLineBytes;
    if (offset < width * sizeof(typename Function::Element)) {
      ptx::prefetch_l2(static_cast<const std::byte*>(function.functor.gain) + offset);
    }
  }
  pdl_sync();
  const int64_t index = thread_index() >> (__ffs(plan.group_size) - 1);
  // A spare group takes no rows, but a merge waits for the whole block.
  if (index >= plan.groups && !plan.merges_in_block) return;
  // Groups count back from the last row, for the reason given at reversed_thread_index. Their sums are placed
  // likewise, which lines each up with its weight row.
  const int64_t partial_row = plan.merges_in_block ? blockIdx.x : plan.groups - 1 - index;
  const bool sums_columns = SumsColumns && partial_sums != nullptr;
  Group group(width, plan.group_size,
              sums_columns ? partial_sums + (partial_row * Function::kSumSets * width) : nullptr);
#pragma unroll 1
  for (int64_t row = rows - 1 - index; row >= 0; row -= plan.groups) function(group, row);
  if constexpr (SumsColumns) group.store_column_sums(plan.merges_in_block);
}

template <class Function, bool SumsColumns>
auto kernel_for_many_operands(Plan::Access access) {
  using T = typename Function::Element;
  constexpr int kSets = std::max(Function::kSumSets, 1);
  if constexpr (sizeof(T) < 8) {
    if (access == Plan::Access::register_pack) {
      return group_per_row<RegisterGroup<T, 1, kSets>, Function, SumsColumns>;
    }
  }
  return group_per_row<StreamingGroup<T, 1, kSets, kBlockThreads>, Function, SumsColumns>;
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
    const auto plan = rows::Plan::of(rows, width, sizeof(T), sums_columns, function.weight_rows(),
                                     HasManyOperands<Functor>);
    const Scratch<Wide<T>> partial_sums(device,
                                        sums_columns ? plan.partial_rows() * Typed::kSumSets * width : 0);
    const auto kernel = [&] {
      if constexpr (HasManyOperands<Functor>) {
        return rows::kernel_for_many_operands<Typed, SumsColumns<Functor>>(plan.access);
      } else {
        return rows::kernel_for<Typed, SumsColumns<Functor>>(plan.access);
      }
    }();
    launch_grid(device, {.blocks = plan.blocks, .threads = plan.threads, .pdl = true}, kernel, function, rows,
                width, plan, partial_sums.data());
    const int64_t parts = plan.partial_rows() / function.weight_rows();
    if (sums_columns) reduce_partials(device, dtype_of<Wide<T>>(), partial_sums.data(), parts);
  });
}

}  // namespace backreel::detail
