#pragma once

#include "cuda/attention/launchers.h"
#include "cuda/attention/sm80/tile.cuh"
#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"

// What attention's backward keeps in global memory, and the kernel that prepares it. Eight lanes take a row.
namespace backreel::detail::gpu::attention_sm80 {

// In f16, P is times 2^14 on its way to the tensor cores, which keeps small ones from underflowing.
template <class T>
constexpr int kProbabilityBias = std::is_same_v<T, Half> ? 14 : 0;
template <class T>
constexpr float kUnbias = 1.0F / (1 << kProbabilityBias<T>);

struct alignas(16) RowState {
  float max, log_factor;  // P is 2^(log2_scale * (score - max) + log_factor).
  float delta;            // The dot product of the row's result and its gradient, times kUnbias.
};

struct BackwardWorkspace {
  int64_t row_count;
  RowState* rows;  // In the order of the statistics.
  // dQ so far, as [padded width / 16, rows, 16], so that a warp's access to 8 rows is contiguous.
  float* dq;
  unsigned* progress;  // For each tile of keys, the last step whose dQ it has added.
  unsigned* ticket;    // The next tile of keys.
};

constexpr int kRowLanes = 8;
// No tile has this number, nor any that counting can make of it.
constexpr unsigned kNoTicket = 1U << 31;

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    prepare_backward(const __grid_constant__ AttentionBackwardParams backward, BackwardWorkspace workspace,
                     int64_t key_tiles, Divisor heads, Divisor queries) {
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
  for (int64_t i = thread_index(); i < key_tiles; i += int64_t{gridDim.x} * kBlockThreads)
    workspace.progress[i] = 0;

  const int64_t index = std::min(thread_index() / kRowLanes, params.rows() - 1);
  const int64_t head = heads.remainder(index);
  const int64_t token = queries.remainder(heads.quotient(index));
  const int64_t batch = queries.quotient(heads.quotient(index));
  const int first_column = lane_index() % kRowLanes * kChunk;
  float delta = 0;
#pragma unroll 2
  for (int column = first_column; column < params.value_width; column += kRowLanes * kChunk) {
    const auto out = RawPack<T>::load_cs(params.out.at<T>(batch, token, head) + column);
    const auto dy = RawPack<T>::load(backward.dy.at<T>(batch, token, head) + column);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) delta = fmaf(out[i], dy[i], delta);
  }
  delta = warp_reduce<kRowLanes>(delta, [](float a, float b) { return a + b; });
  if (thread_index() / kRowLanes > index) return;

  const int64_t row = (((batch * params.heads) + head) * params.queries) + token;
  const auto [row_max, sum] = static_cast<const SoftmaxStatistics<float>*>(params.statistics)[row];
  const float log_factor = sum == 0 ? -INFINITY : kProbabilityBias<T> - log2f(sum);
  if (first_column == 0) workspace.rows[row] = {row_max, log_factor, delta * kUnbias<T>};
  if (sum != 0) return;
  // No tile of keys comes to a row that sees none.
  for (int column = first_column; column < params.width; column += kRowLanes * kChunk) {
    *reinterpret_cast<uint4*>(backward.dq.at<T>(batch, token, head) + column) = {};
  }
}

}  // namespace backreel::detail::gpu::attention_sm80
