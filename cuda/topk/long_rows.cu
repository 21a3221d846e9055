#include "filter.cuh"
#include "launch.cuh"
#include "launchers.h"
#include "pieces.cuh"
#include "visit_dtype.h"

// A block guesses a bar from a sample, reads its scores once, and keeps those that pass. If k or more pass,
// the winners are among them. If not, it reads the window again with no bar. docs/exact-topk.md has the
// argument.
namespace backreel::detail::gpu::selection {
namespace {

template <class T, int Threads, int Width>
__global__ void __launch_bounds__(Threads, LongRowsPlan::most_resident(Threads, Width, sizeof(T)))
    topk_long_rows(const __grid_constant__ TopKKernel kernel, const __grid_constant__ LongRowsPlan plan,
                   const __grid_constant__ PieceLists lists) {
  const auto bundle_index = static_cast<int>(blockIdx.x / plan.pieces);
  Bundle<Threads, Width> bundle(kernel, plan, bundle_index);
  workspace<Threads>().select.reset();
  // A loop, so that the filter's code is there once. The second read cannot find too few.
  for (bool is_first_read = true;; is_first_read = false) {
    const int pieces = is_first_read ? plan.pieces : 1;
    const auto piece = static_cast<int>(blockIdx.x % pieces);
    Filter<T, Threads, Width>(kernel, plan, bundle, piece, pieces).run(is_first_read);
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

void launch_long_rows_topk(Gpu device, const TopKKernel& kernel, const LongRowsPlan& plan) {
  const Scratch<Candidate> candidates(device, plan.lists() * plan.most_winners);
  const Scratch<int> counts(device, plan.lists());
  const PieceLists lists{candidates.data(), counts.data(), GpuRuntime::of(device).arrival_counters()};
  const int64_t scores_spanned = ((kernel.outer - 1) * kernel.outer_stride) + (kernel.length * kernel.inner);
  const Grid grid{.blocks = plan.blocks(),
                  .threads = plan.threads,
                  .shared_bytes = static_cast<size_t>(plan.shared_bytes()),
                  .read_once = kernel.scores,
                  .read_once_bytes = scores_spanned * element_size(kernel.dtype)};
  visit_among<float, BFloat16, Half>(
      kernel.dtype, [&]<class T>() { launch_grid(device, grid, kernel_for<T>(plan), kernel, plan, lists); });
}

}  // namespace backreel::detail::gpu::selection
