#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/topk/filter.cuh"
#include "cuda/topk/launchers.h"
#include "cuda/topk/split_merge.cuh"

// A block guesses a bar from a sample, reads its scores once, and keeps those that pass. If k or more pass,
// the winners are among them. If not, it reads the window again with no bar. docs/internals/exact-topk.md has
// the argument.
namespace backreel::detail::gpu::selection {
namespace {

template <class T, int Threads, int Width>
__global__ void __launch_bounds__(Threads, LongRowsPlan::most_resident(Threads, Width, sizeof(T)))
    topk_long_rows(const __grid_constant__ TopKParams params, const __grid_constant__ LongRowsPlan plan,
                   const __grid_constant__ PieceLists lists) {
  const auto bundle_index = static_cast<int>(blockIdx.x / plan.pieces);
  Bundle<Threads, Width> bundle(params, plan, bundle_index);
  workspace<Threads>().select.reset();
  // A loop, so that the filter's code is there once. The second read cannot find too few.
  for (bool is_first_read = true;; is_first_read = false) {
    const int pieces = is_first_read ? plan.pieces : 1;
    const auto piece = static_cast<int>(blockIdx.x % pieces);
    Filter<T, Threads, Width>(params, plan, bundle, piece, pieces).run(is_first_read);
    if (pieces > 1) {
      const Pieces<Threads, Width> all(lists, plan, bundle_index);
      if (!all.hand_in(bundle, piece)) return;
      all.collect(bundle);
    }
    if (!bundle.has_too_few()) break;
  }
  bundle.answer();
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
  const Scratch<Candidate> candidates(device, plan.lists() * plan.most_winners);
  const Scratch<int> counts(device, plan.lists());
  const PieceLists lists{candidates.data(), counts.data(), GpuRuntime::of(device).arrival_counters()};
  const int64_t scores_spanned = ((params.outer - 1) * params.outer_stride) + (params.length * params.inner);
  const Grid grid{.blocks = plan.blocks(),
                  .threads = plan.threads,
                  .shared_bytes = static_cast<size_t>(plan.shared_bytes()),
                  .read_once = params.scores,
                  .read_once_bytes = scores_spanned * element_size(params.dtype)};
  visit_among<float, BFloat16, Half>(
      params.dtype, [&]<class T>() { launch_grid(device, grid, kernel_for<T>(plan), params, plan, lists); });
}

}  // namespace backreel::detail::gpu::selection
