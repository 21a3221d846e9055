#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/topk/filter.cuh"
#include "cuda/topk/plan.h"
#include "cuda/topk/split_merge.cuh"

// A block takes a row set (up to four interleaved rows), or one part of it if rows are split. It estimates a
// threshold from a sample, reads the scores once, a tile per warp, and compacts those that pass into shared
// memory. If k or more pass, a radix select among them gives the top k. If not, the fallback reads the window
// again with no threshold. docs/internals/exact-topk.md has the proof.
namespace backreel::detail::gpu::topk {
namespace {

template <class T, int Threads, int Width>
__global__ void __launch_bounds__(Threads, LongRowsPlan::max_blocks_per_sm(Threads, Width, sizeof(T)))
    topk_long_rows(const __grid_constant__ TopKParams params, const __grid_constant__ LongRowsPlan plan,
                   const __grid_constant__ PartLists lists) {
  const auto set_index = static_cast<int>(blockIdx.x / plan.parts);
  RowSet<Threads, Width> row_set(params, plan, set_index);
  workspace<Threads>().select.reset();
  // A loop, so that the filter is inlined only once. The fallback always finds k.
  for (bool is_first_read = true;; is_first_read = false) {
    const int parts = is_first_read ? plan.parts : 1;
    const auto part = static_cast<int>(blockIdx.x % parts);
    Filter<T, Threads, Width>(params, plan, row_set, part, parts).run(is_first_read);
    if (parts > 1) {
      const SplitMerge<Threads, Width> merger(lists, plan, set_index);
      if (!merger.publish(row_set, part)) return;
      merger.merge(row_set);
    }
    if (!row_set.has_too_few()) break;
  }
  row_set.write_rows();
}

// The shapes that `best_threads` chooses from.
template <class T>
auto kernel_for(const LongRowsPlan& plan) {
  if (plan.width == 4) return plan.threads == 256 ? topk_long_rows<T, 256, 4> : topk_long_rows<T, 512, 4>;
  if (plan.width == 2) return topk_long_rows<T, 256, 2>;
  if (plan.threads == 128) return topk_long_rows<T, 128, 1>;
  return plan.threads == 256 ? topk_long_rows<T, 256, 1> : topk_long_rows<T, 512, 1>;
}

}  // namespace

void launch_long_rows_topk(Gpu device, const TopKParams& params, const LongRowsPlan& plan) {
  const Scratch<Candidate> candidates(device, plan.lists() * plan.max_selected);
  const Scratch<int> counts(device, plan.lists());
  const PartLists lists{candidates.data(), counts.data(), counters_of(device).arrivals};
  const int64_t scores_spanned = ((params.outer - 1) * params.outer_stride) + (params.length * params.inner);
  const Grid grid{.blocks = plan.blocks(),
                  .threads = plan.threads,
                  .shared_bytes = static_cast<size_t>(plan.shared_bytes()),
                  .read_once = params.scores,
                  .read_once_bytes = scores_spanned * element_size(params.dtype)};
  visit_among<float, BFloat16, Half>(
      params.dtype, [&]<class T>() { launch_grid(device, grid, kernel_for<T>(plan), params, plan, lists); });
}

}  // namespace backreel::detail::gpu::topk
