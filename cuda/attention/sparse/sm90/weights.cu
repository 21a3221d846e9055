#include "cuda/attention/sparse/sm90/weights.h"

#include "core/kernels/visit_dtype.h"
#include "cuda/attention/sparse/sm90/gather.cuh"

// The first kernel of sparse attention's backward on sm_90a. An item is 64 heads of a query. For each tile of
// keys one warpgroup, with Q in registers, computes P from S = Q K^T. Another, with dY, computes dS from P
// and dP = dY V^T. So each one's arithmetic runs during the other's wgmmas. Both results take the place of
// boxes of the tile that have been read, and go out from there.
namespace backreel::detail::gpu {
namespace {

using namespace attention_sm90;

constexpr int kKeys = SparseWeights::kTileKeys, kStages = 3;
constexpr int kHeadStages = 3;  // An item's first stages hold its rows of q, dy and the result.
constexpr int kProbabilityBox = kValueBoxes, kGradientBox = 0;
using Scores = Accumulator<kStep, kKeys>;
using State = PipelineState<kStages>;

struct WeightsArguments : SparseArguments {
  Heads dy;
  SparseWeights weights;
};

template <class T>
struct WeightsShared {
  static constexpr int kThreads = 3 * kWarpgroupThreads;

  Boxes<T, kKeys, LatentShape::kWidth> stages[kStages];
  // Stages fill in order, and a warpgroup skips two at most, so it cannot mistake a barrier's phase.
  Pipeline<kStages> pipeline;
  ptx::Mbarrier probabilities_full[kStages];  // Its phases count tiles of keys alone.

  __device__ auto& heads_in(State state) { return stages[state.stage()]; }
  __device__ auto& keys_in(State state) { return stages[state.stage()]; }

  __device__ const auto& wait_for(State state) {
    pipeline.consumer_wait(state);
    return stages[state.stage()];
  }
};

template <class T>
__device__ __forceinline__ void produce(const WeightsArguments& arguments, WeightsShared<T>& shared) {
  RowGatherer<T, WeightsShared<T>> gatherer(arguments, shared);
  for (uint32_t item = blockIdx.x; item < arguments.items; item += gridDim.x) {
    const int head = arguments.first_head(item);
    gatherer.template load_heads<kTileHeads>(arguments.params.q, item, head, 0, kLatentBoxes);
    gatherer.template load_heads<kTileHeads>(arguments.dy, item, head, 0, kValueBoxes);
    gatherer.template load_heads<kTileHeads>(arguments.params.out, item, head, 0, kValueBoxes);
    gatherer.template load_keys<kKeys>(item, arguments.length_of(item), 0);
  }
}

template <class T>
__device__ __forceinline__ void compute_probabilities(const WeightsArguments& arguments,
                                                      WeightsShared<T>& shared) {
  const float scale = log2_scale(arguments.params.scale);
  State state, tiles;
  for (uint32_t item = blockIdx.x; item < arguments.items; item += gridDim.x) {
    float max[Scores::kOwnRows], offset[Scores::kOwnRows];
#pragma unroll
    for (int i = 0; i < Scores::kOwnRows; ++i) {
      const int head = arguments.first_head(item) + (warp_in_warpgroup() * kStep) + Scores::row(i);
      const auto row =
          head < arguments.heads ? arguments.statistics_of(item)[head] : SoftmaxStatistics<float>{};
      max[i] = row.max;
      offset[i] = row.sum == 0 ? -INFINITY : kProbabilityBias<T> - log2f(row.sum);
    }
    ptx::RegisterOperand<T, LatentShape::kWidth / kStep> q;
    load_operand(q, shared.wait_for(state), warp_in_warpgroup() * kStep);
    release_stage(shared.pipeline.empty_barrier(state), 0);
    state.count += kHeadStages;

    for (int left = arguments.length_of(item); left > 0; left -= kKeys, state.advance(), tiles.advance()) {
      const auto& keys = shared.wait_for(state);
      ptx::fence_proxy_async();
      Scores s;
      ptx::wgmma_group<kKeys, q.kSlices>(s.values, q, keys.along_width(), 0, false);
      ptx::wgmma_wait_for<kKeys>(s.values);
      sync_warpgroup(0);  // All have read what P overwrites.
      s.for_each_pair([&](int i, int /*j*/, float* two) {
        two[0] = ptx::ex2(fmaf(two[0] - max[i], scale, offset[i]));
        two[1] = ptx::ex2(fmaf(two[1] - max[i], scale, offset[i]));
      });
#pragma unroll
      for (int i = 0; i < Scores::kOwnRows; ++i) {
        // A head past the last has a q of zeros, which an infinite key turns into NaN.
        const int weighed = offset[i] == -INFINITY ? 0 : left;
        if (weighed < kKeys) s.mask(i, 0, weighed, 0);
      }
      store_transposed(keys.address(kProbabilityBox), rounded<T>(s));
      ptx::fence_proxy_async();
      shared.probabilities_full[tiles.stage()].arrive();  // The other warpgroup releases the stage.
    }
  }
}

// Each of a thread's rows' dot product of the result and its gradient, times kUnbias.
template <class T, int Slices>
__device__ __forceinline__ void sum_deltas(float (&deltas)[Scores::kOwnRows],
                                           const ptx::RegisterOperand<T, Slices>& dy, const auto& out,
                                           int first_row) {
  float2 sums[4] = {};
#pragma unroll
  for (int i = 0; i < Slices; ++i) {
    const ptx::Fragment result = ptx::ldmatrix<false>(fragment_address(out, first_row, i));
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const float2 a = ptx::widen_pair<T>(result.registers[r]),
                   b = ptx::widen_pair<T>(dy.slices[i].registers[r]);
      sums[r] = {fmaf(a.x, b.x, sums[r].x), fmaf(a.y, b.y, sums[r].y)};
    }
  }
#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) {
    deltas[i] = kUnbias<T> * warp_reduce<4>((sums[i].x + sums[i].y) + (sums[i + 2].x + sums[i + 2].y),
                                            [](float a, float b) { return a + b; });
  }
}

template <class T>
__device__ __forceinline__ void compute_gradients(const WeightsArguments& arguments,
                                                  WeightsShared<T>& shared) {
  const SparseWeights& weights = arguments.weights;
  State state, tiles;
  for (uint32_t item = blockIdx.x; item < arguments.items; item += gridDim.x) {
    const State of_dy{state.count + 1}, of_result{state.count + 2};
    ptx::RegisterOperand<T, LatentShape::kValueWidth / kStep> dy;
    load_operand(dy, shared.wait_for(of_dy), warp_in_warpgroup() * kStep);
    release_stage(shared.pipeline.empty_barrier(of_dy), 1);
    float deltas[Scores::kOwnRows];
    sum_deltas(deltas, dy, shared.wait_for(of_result), warp_in_warpgroup() * kStep);
    release_stage(shared.pipeline.empty_barrier(of_result), 1);
    state.count += kHeadStages;

    std::byte* to = weights.plane(item / arguments.parts, item % arguments.parts);
    for (int left = arguments.length_of(item); left > 0; left -= kKeys, state.advance(), tiles.advance()) {
      const auto& keys = shared.wait_for(state);
      ptx::fence_proxy_async();
      Scores dp;
      ptx::wgmma_group<kKeys, dy.kSlices>(dp.values, dy, keys.along_width(), 0, false);
      shared.probabilities_full[tiles.stage()].wait(tiles.phase());
      ptx::Fragment p[kKeys / kStep];
#pragma unroll
      for (int i = 0; i < kKeys / kStep; ++i) {
        p[i] = ptx::ldmatrix<true>(transposed_fragment_address(keys.address(kProbabilityBox), i));
      }
      ptx::wgmma_wait_for<kKeys>(dp.values);
      sync_warpgroup(1);  // All have read what dS overwrites.
      dp.for_each_pair([&](int i, int j, float* two) {
        const float2 weight = ptx::widen_pair<T>(p[j / 2].registers[(j % 2 * 2) + i]);
        two[0] = weight.x * fmaf(two[0], kUnbias<T>, -deltas[i]);
        two[1] = weight.y * fmaf(two[1], kUnbias<T>, -deltas[i]);
      });
      store_transposed(keys.address(kGradientBox), rounded<T>(dp));
      ptx::fence_proxy_async();
      release_stage(shared.pipeline.empty_barrier(state), 1, [&] {
        ptx::bulk_store(to, keys.boxes[kGradientBox], SparseWeights::kTileBytes);
        ptx::bulk_store(to + (weights.halves * weights.plane_bytes), keys.boxes[kProbabilityBox],
                        SparseWeights::kTileBytes);
        ptx::tma_store_commit();
        ptx::tma_store_wait<0>();
      });
      to += SparseWeights::kTileBytes;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(WeightsShared<T>::kThreads, 1)
    sparse_attention_weights(const __grid_constant__ WeightsArguments arguments) {
  extern __shared__ __align__(kTileAlignment) std::byte bytes[];
  auto& shared = *reinterpret_cast<WeightsShared<T>*>(bytes);
  const int warpgroup = uniform_warp_index() / kWarpgroupWarps;
  if (threadIdx.x == 0) {
    shared.pipeline.init(kWarpgroupThreads, 1);
    for (ptx::Mbarrier& barrier : shared.probabilities_full) barrier.init(kWarpgroupThreads);
  }
  __syncthreads();
  pdl_sync();

  constexpr int kProducerRegisters = 40;
  if (warpgroup == 2) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    produce(arguments, shared);
  } else {
    ptx::setmaxnreg_inc<consumer_registers(2, kProducerRegisters)>();
    warpgroup == 0 ? compute_probabilities(arguments, shared) : compute_gradients(arguments, shared);
  }
}

}  // namespace

void launch_sparse_weights(Gpu device, const SparseAttentionBackwardParams& backward, const KeyLists& lists,
                           const SparseWeights& weights) {
  const WeightsArguments arguments{{backward.forward, lists, weights.halves}, backward.dy, weights};
  visit_among<BFloat16, Half>(backward.forward.dtype, [&]<class T>() {
    launch_grid(device, arguments.grid<WeightsShared<T>>(device), sparse_attention_weights<T>, arguments);
  });
}

}  // namespace backreel::detail::gpu
