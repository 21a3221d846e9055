// Turns 16-bit logits into their gradient in place, with one read of DRAM and one write. RowParams would read
// so long a row four times.
//
// A block takes a row, and thread t its packs t, t + threads and so on. The first pass is an online softmax.
// It keeps as much of the row as fits in shared memory, and the second finds the rest in L2. A thread reads
// only what it copied itself, so the passes need no barriers.
#include <limits>
#include <numbers>

#include "cuda/nn/head_rows_plan.h"
#include "cuda/primitives/map.cuh"
#include "cuda/primitives/warp.cuh"
#include "ops/common/kernel_override.h"
#include "ops/nn/linear_cross_entropy_params.h"

namespace backreel::detail {
namespace {

using namespace gpu;

constexpr int kCount = kPackBytes / 2;
// The packs that a thread has in flight.
constexpr int kStages = 6;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Values = Pack<float, kCount>;

// Good to about 2^-20 wherever the result matters, which is far finer than 16-bit logits.
__device__ float approximate_exp(float x) { return ptx::ex2(x * std::numbers::log2e_v<float>); }

// Every thread gets the result. `by_warp` must not be used again.
template <class Combine>
__device__ float block_reduce(float value, float identity, float* by_warp, const Combine& combine) {
  value = warp_reduce<kWarpThreads>(value, combine);
  if (lane_index() == 0) by_warp[warp_index()] = value;
  __syncthreads();
  const bool is_a_warp = lane_index() < static_cast<int>(blockDim.x) / kWarpThreads;
  return warp_reduce<kWarpThreads>(is_a_warp ? by_warp[lane_index()] : identity, combine);
}

template <class T>
struct Row {
  T* logits;
  RawPack<T>* kept;
  int packs, kept_packs;
  int target;

  // Starts a pack on its way from DRAM, as one group of copies.
  __device__ void fetch(int pack) const {
    if (pack < kept_packs) {
      ptx::cp_async(ptx::shared_address(kept + pack), at(pack));
    } else if (pack < packs) {
      ptx::prefetch_l2(at(pack));
    }
    ptx::cp_async_commit();
  }

  __device__ Values load(int pack) const {
    const RawPack<T> raw = pack < kept_packs ? kept[pack] : RawPack<T>::load(at(pack));
    Values values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = raw[i];
    return values;
  }

  __device__ Values load_without_target(int pack) const {
    Values values = load(pack);
    if (pack != target / kCount) return values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = i == target % kCount ? -kInfinity : values[i];
    return values;
  }

  __device__ void store_zeros() const {
    for (int pack = threadIdx.x; pack < packs; pack += blockDim.x) store_rounded(at(pack), Values{});
  }

  __device__ T* at(int pack) const { return logits + (pack * kCount); }
};

template <class T>
__global__ void __launch_bounds__(HeadRowsPlan::kMaxThreads, 1)
    block_per_row(const __grid_constant__ CrossEntropyInPlaceParams params, int kept_packs) {
  extern __shared__ uint4 shared_memory[];
  auto* by_warp = reinterpret_cast<float*>(shared_memory);
  pdl_sync();
  // In reverse, for the reason given at reversed_thread_index.
  const int64_t index = params.rows - 1 - blockIdx.x;
  const Row<T> row{
      .logits = static_cast<T*>(params.logits) + (index * params.width),
      .kept = reinterpret_cast<RawPack<T>*>(shared_memory + (HeadRowsPlan::kReductionBytes / kPackBytes)),
      .packs = static_cast<int>(params.width / kCount),
      .kept_packs = kept_packs,
      .target = static_cast<int>(params.targets[index])};
  const int threads = blockDim.x;
  const bool wants_gradient = params.grad_loss != nullptr;
  double* terms = params.terms + (2 * index);
  if (row.target == Targets::kIgnored) {
    if (threadIdx.x == 0) terms[0] = terms[1] = 0;
    if (wants_gradient) row.store_zeros();
    return;
  }

  int pack = threadIdx.x;
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) row.fetch(pack + (stage * threads));
  const float at_target = widen(row.logits[row.target]);
  const float weight =
      wants_gradient ? static_cast<const float*>(params.grad_loss)[index * params.grad_loss_stride] : 0;

  // The sum leaves the target out, so that 1 - p does not cancel where p is near 1. The maximum is never
  // -inf, which would make NaN of a masked logit.
  float own_max = fmaxf(at_target, std::numeric_limits<float>::lowest());
  float own_sum = 0;
  for (; pack < row.packs; pack += threads) {
    row.fetch(pack + (kStages * threads));
    ptx::cp_async_wait<kStages>();
    const Values values = row.load_without_target(pack);
    const float old_max = own_max;
#pragma unroll
    for (int i = 0; i < kCount; ++i) own_max = fmaxf(own_max, values[i]);
    own_sum *= approximate_exp(old_max - own_max);
#pragma unroll
    for (int i = 0; i < kCount; ++i) own_sum += approximate_exp(values[i] - own_max);
  }
  const float row_max =
      block_reduce(own_max, -kInfinity, by_warp, [](float a, float b) { return fmaxf(a, b); });
  const float others = block_reduce(own_sum * approximate_exp(own_max - row_max), 0, by_warp + kWarpThreads,
                                    [](float a, float b) { return a + b; });
  const float target_exp = approximate_exp(at_target - row_max);
  const bool is_all_masked = others + target_exp == 0;
  if (threadIdx.x == 0) {
    terms[0] = is_all_masked ? kInfinity : row_max - at_target + log1pf(others + (target_exp - 1));
    terms[1] = 1;
  }
  if (!wants_gradient) return;
  if (is_all_masked || weight == 0) return row.store_zeros();

  // Backwards, so that the packs which only L2 holds come first.
  const float scale = weight / (others + target_exp);
#pragma unroll 2
  for (pack -= threads; pack >= 0; pack -= threads) {
    Values values = row.load(pack);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = approximate_exp(values[i] - row_max) * scale;
    store_rounded(row.at(pack), values);
  }
  __syncthreads();
  if (threadIdx.x == 0) row.logits[row.target] = convert<T>(-others * scale);
}

}  // namespace

// Beside GEMMs in f32 or f64 the plain kernels cost little.
void CrossEntropyInPlaceParams::run(Gpu device) const {
  constexpr int64_t kMaxWidth = 1 << 30;
  if (element_size(dtype) != 2 || width % kCount != 0 || width > kMaxWidth || !may_take_tuned_kernel()) {
    return run_plain(device);
  }
  const auto plan = HeadRowsPlan::of(width / kCount, traits_of(device));
  visit_among<BFloat16, Half>(dtype, [&]<class T>() {
    launch_grid(device,
                {.blocks = rows, .threads = plan.threads, .shared_bytes = plan.shared_bytes(), .pdl = true},
                block_per_row<T>, *this, plan.kept_packs);
  });
}

template void MapParams<ScaleAndRound>::run(Gpu) const;

}  // namespace backreel::detail
