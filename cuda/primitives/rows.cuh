#pragma once

#include "cuda/primitives/thread_group.cuh"
#include "ops/common/row_params.h"

// The GPU kernel of RowParams. Each op instantiates it in its own folder.
namespace backreel::detail {

static_assert(kMatrixAlignment % gpu::kPackBytes == 0);
namespace gpu::rows {

template <class Team, class Function, bool SumsColumns>
__global__ void __launch_bounds__(Team::kMaxThreads, Team::kMinBlocks)
    team_per_row(const __grid_constant__ Function function, int64_t rows, int64_t width, int team_size,
                 Wide<typename Function::Element>* partial_sums) {
  pdl_sync();
  Team team(width, team_size, SumsColumns ? partial_sums : nullptr);
  const int size_bits = __ffs(team_size) - 1;
  const int64_t teams = (int64_t{gridDim.x} * blockDim.x) >> size_bits;
  // From the last row, for the reason given at thread_index_from_last_block.
#pragma unroll 1
  for (int64_t row = thread_index() >> size_bits; row < rows; row += teams) function(team, rows - 1 - row);
  if constexpr (SumsColumns) team.finish_columns();
}

template <class Function, bool SumsColumns>
auto kernel_for(Plan::Access access) {
  using T = typename Function::Element;
  if constexpr (sizeof(T) < 8) {
    if (access == Plan::Access::held_pack) return team_per_row<HoldingTeam<T, 1>, Function, SumsColumns>;
    if (access == Plan::Access::held_packs) {
      return team_per_row<HoldingTeam<T, kHeldPacks>, Function, SumsColumns>;
    }
    if (access == Plan::Access::streamed_packs) {
      return team_per_row<StreamingTeam<T, Pack<T>::kCount>, Function, SumsColumns>;
    }
  }
  return team_per_row<StreamingTeam<T, 1>, Function, SumsColumns>;
}

}  // namespace gpu::rows

template <class Family>
void RowParams<Family>::run(Gpu device) const {
  using namespace gpu;
  visit([&]<class Typed>(const Typed& function) {
    using T = typename Typed::Element;
    const bool sums_columns = column_sums().out != nullptr;
    const auto plan = rows::Plan::of(rows, width, sizeof(T), sums_columns);
    const Scratch<Wide<T>> partial_sums(device, sums_columns ? plan.column_parts() * width : 0);
    launch_grid(device, {.blocks = plan.blocks, .threads = plan.threads, .pdl = true},
                rows::kernel_for<Typed, SumsColumns<Family>>(plan.access), function, rows, width, plan.team,
                partial_sums.data());
    if (sums_columns) add_up(device, dtype_of<Wide<T>>(), partial_sums.data(), plan.column_parts());
  });
}

}  // namespace backreel::detail
