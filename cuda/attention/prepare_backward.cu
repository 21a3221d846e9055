#include "cuda/attention/launchers.h"
#include "cuda/attention/tile.cuh"
#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"

// Fills the workspace of attention's backward. Four lanes take a row.
namespace backreel::detail::gpu {
namespace {

using namespace attention_parts;

constexpr int kRowLanes = 4;

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    prepare_backward(const __grid_constant__ AttentionBackwardParams backward, BackwardWorkspace workspace,
                     Divisor heads, Divisor queries) {
  const AttentionParams& params = backward.forward;
  pdl_sync();
  if (blockIdx.x == 0) {
    // Forward has reported bad boundaries. With them a block could wait for a tile that nobody takes.
    bool is_bad = false;
    for (int64_t i = threadIdx.x; params.is_packed() && i < params.sequences.count; i += kBlockThreads) {
      is_bad |= params.sequences.start(i) > params.sequences.start(i + 1) || params.sequences.start(0) != 0 ||
                params.sequences.start(i + 1) > params.queries;
    }
    is_bad = __syncthreads_or(is_bad) != 0;
    if (threadIdx.x == 0) *workspace.ticket = is_bad ? kNoTicket : 0;
  }
  for (int64_t i = thread_index(); i < workspace.progress_count; i += int64_t{gridDim.x} * kBlockThreads) {
    workspace.progress[i] = 0;
  }

  const int64_t index = std::min(thread_index() / kRowLanes, params.rows() - 1);
  const int64_t head = heads.remainder(index);
  const int64_t token = queries.remainder(heads.quotient(index));
  const int64_t batch = queries.quotient(heads.quotient(index));
  const int64_t row = (((batch * params.heads) + head) * params.queries) + token;
  const auto [row_max, sum] = static_cast<const SoftmaxStatistics<float>*>(params.statistics)[row];
  const int first_column = lane_index() % kRowLanes * kChunk;
  const T* const out = params.out.at<T>(batch, token, head);
  const T* const dy = backward.dy.at<T>(batch, token, head);
  float delta = 0;
  constexpr int kApart = kRowLanes * kChunk;
  for (int column = first_column; column < params.value_width; column += 2 * kApart) {
    // All four loads start before the first is needed.
    const bool has_second = column + kApart < params.value_width;
    const RawPack<T> outs[] = {RawPack<T>::load_cs(out + column),
                               has_second ? RawPack<T>::load_cs(out + column + kApart) : RawPack<T>{}};
    const RawPack<T> dys[] = {RawPack<T>::load(dy + column),
                              has_second ? RawPack<T>::load(dy + column + kApart) : RawPack<T>{}};
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i)
      delta = fmaf(outs[i / kChunk][i % kChunk], dys[i / kChunk][i % kChunk], delta);
  }
  delta = warp_reduce<kRowLanes>(delta, [](float a, float b) { return a + b; });
  if (thread_index() / kRowLanes > index) return;

  const float log_factor = sum == 0 ? -INFINITY : kProbabilityBias<T> - log2f(sum);
  const float scale = log2_scale(params.scale);
  const float folded = is_foldable(row_max, scale) ? row_max : 0;
  if (first_column == 0)
    workspace.rows[row] = {row_max - folded, fmaf(-folded, scale, log_factor), delta * kUnbias<T>};
  if (sum != 0) return;
  // No tile of keys comes to a row that sees none.
  for (int column = first_column; column < params.width; column += kRowLanes * kChunk) {
    *reinterpret_cast<uint4*>(backward.dq.at<T>(batch, token, head) + column) = {};
  }
}

}  // namespace

void launch_prepare_backward(Gpu device, const AttentionBackwardParams& backward,
                             const BackwardWorkspace& workspace) {
  const AttentionParams& params = backward.forward;
  visit_among<BFloat16, Half>(params.dtype, [&]<class T>() {
    launch_grid(device, {.blocks = divide_up(params.rows() * kRowLanes, kBlockThreads), .pdl = true},
                prepare_backward<T>, backward, workspace, Divisor(params.heads), Divisor(params.queries));
  });
}

}  // namespace backreel::detail::gpu
