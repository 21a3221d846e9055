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


#ifndef WKEYS
#define WKEYS 64
#endif
constexpr int kKeys = WKEYS, kStages = 192 / kKeys;
constexpr int kStageHeads = kKeys < 64 ? 32 : 64, kHeadStages = kTileHeads / kStageHeads;
constexpr int kBoxBytes = kKeys * SparseWeights::kRowBytes;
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

  // An item's first stages hold its rows of q, dy and the result in turn. A warpgroup skips too few of them at
  // a time to mistake a barrier's phase.
  Boxes<T, kKeys, LatentShape::kWidth> stages[kStages];
  Boxes<T, kKeys, kTileHeads> ds;
  Pipeline<kStages> pipeline;
  ptx::Mbarrier probabilities_full[kStages];  // Its phases count tiles of keys alone.

  __device__ auto& heads_in(State state) { return stages[state.stage()]; }
  __device__ auto& keys_in(State state) { return stages[state.stage()]; }
  static __device__ int slots_for(int length) { return (length + SparseWeights::kTileKeys - 1) & -SparseWeights::kTileKeys; }


  __device__ const auto& wait_for(State state) {
    pipeline.consumer_wait(state);
    return stages[state.stage()];
  }

  // Both warpgroups release a tile of keys. The one that reads a stage of heads counts twice.
  __device__ void release(State state, int times = 1) {
    __syncwarp();
    if (lane_index() < times) pipeline.empty_barrier(state).arrive();
  }

  // Calls read(stage, first_row) in the warps whose heads are in this stage.
  __device__ __forceinline__ void take_heads(State state, int part, const auto& read) {
    const auto& stage = wait_for(state);
    const int head = warp_in_warpgroup() * kStep;
    if (head / kStageHeads == part) read(stage, head % kStageHeads);
    release(state, 2);
  }
};

template <class T>
__device__ __forceinline__ void produce(const WeightsArguments& arguments, WeightsShared<T>& shared) {
  RowGatherer<T, WeightsShared<T>> gatherer(arguments, shared);
  const auto for_each_input = [&](const auto& body) {
    body(arguments.params.q, kLatentBoxes);
    body(arguments.dy, kValueBoxes);
    body(arguments.params.out, kValueBoxes);
  };
  for (uint32_t item = blockIdx.x; item < arguments.items; item += gridDim.x) {
#pragma unroll 1
    for (int head = 0; head < kTileHeads; head += kStageHeads) {
      for_each_input([&](const Heads& x, int boxes) {
        gatherer.template load_heads<kStageHeads>(x, item, arguments.first_head(item) + head, 0, boxes);
      });
    }
    gatherer.template load_keys<kKeys>(item, 0, [](auto&&...) {}, [&](uint32_t next) {
      for_each_input([&](const Heads& x, int boxes) { gatherer.prefetch_heads(x, next, arguments.first_head(next), kTileHeads, 0, boxes); });
    });
  }
}

// By a whole warp.
__device__ void send(std::byte* to, const void* box) {
  if (lane_index() != 0) return;
  ptx::bulk_store(to, box, kBoxBytes);
  ptx::tma_store_commit();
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
      offset[i] = row.sum == 0 ? -INFINITY : kProbabilityBias<T> - log2f(row.sum);
    }
    ptx::RegisterOperand<T, LatentShape::kWidth / kStep> q = {};
#pragma unroll 1
    for (int part = 0; part < kHeadStages; ++part, state.count += 3) {
      shared.take_heads(state, part, [&](const auto& stage, int row) { load_operand(q, stage, row); });
    }

    std::byte* const to = arguments.weights.plane(item / arguments.parts, arguments.parts + (item % arguments.parts));
    for (int slot = 0; slot < shared.slots_for(length); slot += kKeys, state.advance(), tiles.advance()) {
      const int left = length - slot;
      const auto& keys = shared.wait_for(state);
      ptx::fence_proxy_async();
      Scores s;
      ptx::wgmma_group<kKeys, q.kSlices>(s.values, q, keys.along_width(), 0, false);
      
#ifdef PLATE
      if (slot > 0) { ptx::tma_store_wait<0>(); shared.release(state.minus(1)); }
#endif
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
#ifndef INPLACE
      if (warp_in_warpgroup() == 0) {
        shared.probabilities_full[tiles.stage()].wait(tiles.phase());
        send(to + (slot * SparseWeights::kRowBytes), keys.boxes[kProbabilityBox]);
#ifndef PLATE
        ptx::tma_store_wait<0>();
#endif
      }
#ifndef PLATE
      shared.release(state);
#endif
#else
      shared.release(state);
#endif
    }
#ifdef PLATE
    if (length > 0) { ptx::tma_store_wait<0>(); shared.release(state.minus(1)); }
#endif
  }
}

// Each of a thread's rows' dot product of the result and its gradient, times kUnbias.
template <class T, int Slices>
__device__ __forceinline__ void sum_deltas(float (&deltas)[Scores::kOwnRows],
                                           const ptx::RegisterOperand<T, Slices>& dy, const auto& out, int first_row) {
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
    const int length = arguments.length_of(item);
    ptx::RegisterOperand<T, LatentShape::kValueWidth / kStep> dy = {};
    float deltas[Scores::kOwnRows] = {};
#pragma unroll 1
    for (int part = 0; part < kHeadStages; ++part, state.count += 3) {
      shared.take_heads({state.count + 1}, part, [&](const auto& stage, int row) { load_operand(dy, stage, row); });
      shared.take_heads({state.count + 2}, part, [&](const auto& stage, int row) { sum_deltas(deltas, dy, stage, row); });
    }

    std::byte* to = weights.plane(item / arguments.parts, item % arguments.parts);
    for (int left = shared.slots_for(length); left > 0; left -= kKeys, state.advance(), tiles.advance(), to += kBoxBytes) {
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
      
#ifndef INPLACE
      shared.release(state);
      ptx::tma_store_wait<0>();
#endif
      sync_warpgroup(1);  // The last dS has gone out.
      dp.for_each_pair([&](int i, int j, float* two) {
        const float2 weight = ptx::widen_pair<T>(p[j / 2].registers[(j % 2 * 2) + i]);
        two[0] = weight.x * fmaf(two[0], kUnbias<T>, -deltas[i]);
        two[1] = weight.y * fmaf(two[1], kUnbias<T>, -deltas[i]);
      });
      
#ifndef INPLACE
      store_transposed(shared.ds.address(), rounded<T>(dp));
      ptx::fence_proxy_async();
      sync_warpgroup(1);
      if (warp_in_warpgroup() == 0) send(to, &shared.ds);
#else
      store_transposed(keys.address(kGradientBox), rounded<T>(dp));
      ptx::fence_proxy_async();
      sync_warpgroup(1);
      if (warp_in_warpgroup() == 0 && ptx::elect_one()) {
        ptx::bulk_store(to, keys.boxes[kGradientBox], kBoxBytes);
        ptx::bulk_store(to + (weights.halves * weights.plane_bytes), keys.boxes[kProbabilityBox], kBoxBytes);
        ptx::tma_store_commit();
      }
      ptx::tma_store_wait<0>();
      shared.release(state);
#endif
    }
  }
  ptx::tma_store_wait<0>();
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
