#include "cuda/gemm/gemv.cuh"

#include "cuda/primitives/launch.cuh"
#include "ops/moe/gemv_params.h"

// Decoding: one kernel for gate_up and the activation, and one for down and the sum over a token's choices. A
// warp takes a few rows of one slot's matrix. Blocks that are next to each other take the same rows for
// different slots, so that an expert with several is read from memory once.
namespace backreel::detail {
namespace {

using namespace gpu;

constexpr int kWarps = kBlockThreads / kWarpThreads;
constexpr int kGateUpRows = 2;  // The gate's and up's, or else two of the one matrix.
constexpr int kDownRows = 4;

template <class T>
__device__ const T* row_of(const Matrices& matrices, int64_t expert, int64_t row) {
  return static_cast<const T*>(matrices.data) + (expert * matrices.batch_stride) +
         (row * matrices.leading_stride);
}

template <class T, ExpertFunction Function>
__global__ void __launch_bounds__(kBlockThreads, 4)
    gate_up_gemv(const __grid_constant__ ExpertGemvsParams params, unsigned slots, int prefetched_rows,
                 T* activation) {
  constexpr bool kIsGated = is_gated(Function);
  const unsigned slot = blockIdx.x % slots;
  const int64_t hidden = params.layer.hidden;
  const int64_t first =
      ((int64_t{blockIdx.x / slots} * kWarps) + warp_index()) * (kIsGated ? 1 : kGateUpRows);
  const int64_t second = first + (kIsGated ? hidden : 1);
  const T* const token =
      static_cast<const T*>(params.x) + (slot / static_cast<unsigned>(params.slots.choices) * params.width);
  pdl_sync();
  const int64_t expert = params.experts[slot];
  if (expert == params.experts.ids.limit || first >= hidden) return;

  const auto pre = rounded<T>(
      dot_products<T>({row_of<T>(params.gate_up, expert, first), row_of<T>(params.gate_up, expert, second)},
                      token, params.width));
  // Memory would idle between the two kernels. So a slot's warps take turns to ask L2 for rows of its down.
  const int64_t warps = params.layer.pre_width() / kGateUpRows;
#pragma unroll 1
  for (int64_t row = kIsGated ? first : first / kGateUpRows; row < prefetched_rows; row += warps) {
    prefetch_row(row_of<T>(params.down, expert, row), hidden);
  }
  if (lane_index() != 0) return;
  if (params.pre != nullptr) {
    T* const row = static_cast<T*>(params.pre) + (params.slots.row_of[slot] * params.layer.pre_width());
    row[first] = pre[0];
    row[second] = pre[1];
  }
  const auto activated = [](T gate, Wide<T> up) {
    return convert<T>(value_and_slope<Function>(widen(gate)).first * up);
  };
  activation[(slot * hidden) + first] = activated(pre[0], kIsGated ? widen(pre[1]) : 1);
  if constexpr (!kIsGated) activation[(slot * hidden) + second] = activated(pre[1], 1);
}

// A block takes kDownRows features of one token, and its warps take the choices in turn.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, 4)
    down_gemv(const __grid_constant__ ExpertGemvsParams params, const T* activation) {
  __shared__ Wide<T> by_warp[kWarps][kDownRows];
  const auto tokens = static_cast<unsigned>(params.tokens);
  const unsigned token = blockIdx.x % tokens;
  const int64_t first = int64_t{blockIdx.x / tokens} * kDownRows;
  const int64_t hidden = params.layer.hidden;
  const auto choices = static_cast<unsigned>(params.slots.choices);
  const int64_t index = (token * params.width) + first + threadIdx.x;
  const bool stores = threadIdx.x < kDownRows && first + threadIdx.x < params.width;
  pdl_sync();

  // Loaded long before its use, so that nothing waits for it alone.
  T residual{};
  if (stores && params.residual != nullptr) residual = static_cast<const T*>(params.residual)[index];
  Pack<Wide<T>, kDownRows> sums{};
  for (unsigned choice = warp_index(); choice < choices; choice += blockDim.x / kWarpThreads) {
    const unsigned slot = (token * choices) + choice;
    const int64_t expert = params.experts.unreported(slot);
    const Wide<T> weight = params.slots.weight<T>(slot);
    if (expert == params.experts.ids.limit) continue;
    const T* rows[kDownRows];
#pragma unroll
    for (int i = 0; i < kDownRows; ++i) {
      rows[i] = row_of<T>(params.down, expert, std::min(first + i, params.width - 1));
    }
    const auto products = dot_products<T>(rows, activation + (slot * hidden), hidden);
#pragma unroll
    for (int i = 0; i < kDownRows; ++i) sums[i] += weight * products[i];
  }
  if (lane_index() == 0) {
#pragma unroll
    for (int i = 0; i < kDownRows; ++i) by_warp[warp_index()][i] = sums[i];
  }
  __syncthreads();
  if (!stores) return;
  Wide<T> sum = 0;
#pragma unroll 1
  for (int warp = 0; warp < blockDim.x / kWarpThreads; ++warp) sum += by_warp[warp][threadIdx.x];
  static_cast<T*>(params.out)[index] = convert<T>(sum + widen(residual));
}

}  // namespace

void ExpertGemvsParams::run(Gpu device) const {
  visit_float(layer.dtype, [&]<class T>() {
    const int64_t count = tokens * slots.choices;
    const Scratch<T> activation(device, count * layer.hidden);
    // No warp asks for more than four.
    const int64_t prefetched_rows =
        std::min({width, 4 * layer.pre_width() / kGateUpRows,
                  kMaxPrefetchBytes / (count * layer.hidden * int64_t{sizeof(T)})});
    visit_function(layer.function, [&]<ExpertFunction Function>() {
      launch_grid(device, {.blocks = count * divide_up(layer.pre_width(), kWarps * kGateUpRows), .pdl = true},
                  gate_up_gemv<T, Function>, *this, count, prefetched_rows, activation.data());
    });
    const Grid grid{.blocks = tokens * divide_up(width, kDownRows),
                    .threads = static_cast<int>(std::min<int64_t>(slots.choices, kWarps)) * kWarpThreads,
                    .pdl = true};
    launch_grid(device, grid, down_gemv<T>, *this, activation.data());
  });
}

}  // namespace backreel::detail
