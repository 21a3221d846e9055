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

constexpr int kKeys = SparseWeights::kKeys, kStages = 3;
constexpr int kProbabilityBox = kValueBoxes, kGradientBox = 0;
using Scores = Accumulator<kStep, kKeys>;
using State = PipelineState<kStages>;

struct WeightsArguments : SparseArguments {
  Heads dy;
  SparseWeights weights;

  __device__ int first_head(uint32_t item) const { return item % parts * kTileHeads; }
};

template <class T>
struct WeightsShared {
  static constexpr int kThreads = 3 * kWarpgroupThreads;

  // An item's first three hold its rows of q, dy and the result.
  Boxes<T, kKeys, LatentShape::kWidth> stages[kStages];
  Pipeline<kStages> pipeline;
  ptx::Mbarrier probabilities_full[kStages];  // Its phases count tiles of keys alone.

  __device__ const auto& wait_for(State state) {
    pipeline.consumer_wait(state);
    return stages[state.stage()];
  }

  // Both warpgroups release every stage, so that neither can miss a phase.
  __device__ void release(State state) {
    __syncwarp();
    if (ptx::elect_one()) pipeline.empty_barrier(state).arrive();
  }
  __device__ void skip(State& state) {
    wait_for(state);
    release(state);
    state.advance();
  }
};

template <class T>
__device__ __forceinline__ void produce(const WeightsArguments& arguments, WeightsShared<T>& shared) {
  RowGatherer<T, kStages> gatherer(arguments, shared.pipeline);
  for (uint32_t item = blockIdx.x; item < arguments.items; item += gridDim.x) {
    const auto load = [&](const Heads& x, int boxes) {
      gatherer.template load_heads<kTileHeads>(shared.stages[gatherer.stage()], x, item,
                                               arguments.first_head(item), 0, boxes);
    };
    load(arguments.params.q, kLatentBoxes);
    load(arguments.dy, kValueBoxes);
    load(arguments.params.out, kValueBoxes);
    gatherer.template load_keys<kKeys>([&](int stage) -> auto& { return shared.stages[stage]; }, item, 0, 0,
                                       [](int /*step*/, ptx::Mbarrier& /*full*/) {});
  }
}

template <class T>
__device__ __forceinline__ void compute_probabilities(const WeightsArguments& arguments,
                                                      WeightsShared<T>& shared) {
  const float scale = log2_scale(arguments.params.scale);
  State state, tiles;
  for (uint32_t item = blockIdx.x; item < arguments.items; item += gridDim.x) {
    const int length = arguments.length_of(item);
    float max[Scores::kOwnRows], offset[Scores::kOwnRows];
#pragma unroll
    for (int i = 0; i < Scores::kOwnRows; ++i) {
      const int head = arguments.first_head(item) + (warp_in_warpgroup() * kStep) + Scores::row(i);
      const auto row =
          head < arguments.heads ? arguments.statistics_of(item)[head] : SoftmaxStatistics<float>{};
      max[i] = row.max;
      offset[i] = row.sum == 0 ? -INFINITY : -log2f(row.sum);
    }
    ptx::RegisterOperand<T, LatentShape::kWidth / kStep> q;
    load_operand(q, shared.wait_for(state), warp_in_warpgroup() * kStep);
    shared.skip(state);
    shared.skip(state);
    shared.skip(state);

    for (int left = length; left > 0; left -= kKeys, state.advance(), tiles.advance()) {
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
      if (left < kKeys) {
#pragma unroll
        for (int i = 0; i < Scores::kOwnRows; ++i) s.mask(i, 0, left, 0);
      }
      store_transposed(keys.address(kProbabilityBox), rounded<T>(s));
      ptx::fence_proxy_async();
      shared.probabilities_full[tiles.stage()].arrive();
      shared.release(state);
    }
  }
}

// Each of a thread's rows' dot product of the result and its gradient.
template <class T, int Slices>
__device__ __forceinline__ void sum_deltas(float (&deltas)[Scores::kOwnRows],
                                           const ptx::RegisterOperand<T, Slices>& dy, const auto& out) {
  float2 sums[4] = {};
#pragma unroll
  for (int i = 0; i < Slices; ++i) {
    const ptx::Fragment result = ptx::ldmatrix<false>(fragment_address(out, warp_in_warpgroup() * kStep, i));
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const float2 a = ptx::widen_pair<T>(result.registers[r]),
                   b = ptx::widen_pair<T>(dy.slices[i].registers[r]);
      sums[r] = {fmaf(a.x, b.x, sums[r].x), fmaf(a.y, b.y, sums[r].y)};
    }
  }
#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) {
    deltas[i] = warp_reduce<4>((sums[i].x + sums[i].y) + (sums[i + 2].x + sums[i + 2].y),
                               [](float a, float b) { return a + b; });
  }
}

template <class T>
__device__ __forceinline__ void compute_gradients(const WeightsArguments& arguments,
                                                  WeightsShared<T>& shared) {
  const auto scale = static_cast<float>(arguments.params.scale);
  const SparseWeights& weights = arguments.weights;
  State state, tiles;
  for (uint32_t item = blockIdx.x; item < arguments.items; item += gridDim.x) {
    const int length = arguments.length_of(item);
    shared.skip(state);
    ptx::RegisterOperand<T, LatentShape::kValueWidth / kStep> dy;
    load_operand(dy, shared.wait_for(state), warp_in_warpgroup() * kStep);
    shared.skip(state);
    float deltas[Scores::kOwnRows];
    sum_deltas(deltas, dy, shared.wait_for(state));
    shared.skip(state);

    std::byte* to = weights.at(item / arguments.parts, 0) + (item % arguments.parts * weights.kBoxBytes);
    for (int left = length; left > 0;
         left -= kKeys, state.advance(), tiles.advance(), to += weights.step_bytes()) {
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
        two[0] = weight.x * ((two[0] - deltas[i]) * scale);
        two[1] = weight.y * ((two[1] - deltas[i]) * scale);
      });
      store_transposed(keys.address(kGradientBox), rounded<T>(dp));
      ptx::fence_proxy_async();
      sync_warpgroup(1);
      if (warp_in_warpgroup() == 0 && ptx::elect_one()) {
        ptx::bulk_store(to, keys.boxes[kGradientBox], weights.kBoxBytes);
        ptx::bulk_store(to + (weights.step_bytes() / 2), keys.boxes[kProbabilityBox], weights.kBoxBytes);
        ptx::tma_store_commit();
        ptx::tma_store_wait<0>();
      }
      shared.release(state);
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
    shared.pipeline.init(kWarpgroupThreads, 2 * kWarpgroupWarps);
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
