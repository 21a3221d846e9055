#include "core/kernels/visit_dtype.h"
#include "cuda/attention/online_softmax.cuh"
#include "cuda/attention/sparse/sm90/gather.cuh"

// Sparse attention's forward on sm_90a. An item is 64 heads of a query, which are the rows of every GEMM.
//
// The score warpgroup keeps Q in registers, computes S = Q K^T for each tile of keys, and turns it into P.
// The value warpgroup adds P V to the result, of which it has room for all but 64 columns. With Q out of
// shared memory there is room for a deep pipeline of keys, and S takes half the bandwidth. A tile's P V
// starts once the next tile's S has been issued, so that it runs during that tile's softmax.
namespace backreel::detail::gpu {
namespace {

using namespace attention_sm90;

constexpr int kKeys = 48, kStages = 4;
constexpr int kQueryStages = 2, kQueryStageRows = kTileHeads / kQueryStages;
constexpr int kRegisterBoxes = 8;  // Of Q.
using State = PipelineState<kStages>;
constexpr int kScoreBox = kValueBoxes - 1;  // The result's columns that the score warpgroup sums.

template <class T>
struct ForwardShared {
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  using RowPairs = float2[kTileHeads / 2];  // A thread's two rows are adjacent.

  // Only S needs a tile's last box, so P then takes its place, transposed.
  Boxes<T, kKeys, LatentShape::kWidth> stages[kStages];
  Boxes<T, kTileHeads, (kLatentBoxes - kRegisterBoxes) * kBoxColumns> rest_of_q;
  RowPairs corrections[kStages];
  RowPairs inverse_sums[2];  // Of alternate items.
  Pipeline<kStages> pipeline;
  ptx::Mbarrier weights_full[kStages];  // Its phases count tiles of keys alone.

  __device__ auto& heads_in(State state) { return stages[state.stage()]; }
  __device__ auto& keys_in(State state) { return stages[state.stage()]; }
};

__device__ int own_row_pair() { return threadIdx.x % kWarpgroupThreads / 4; }

template <class T>
__device__ __forceinline__ void produce(const SparseArguments& arguments, ForwardShared<T>& shared) {
  RowGatherer<T, ForwardShared<T>> gatherer(arguments, shared);
  const Heads& q = arguments.params.q;
  for (uint32_t item = blockIdx.x; item < arguments.items; item += gridDim.x) {
#pragma unroll 1
    for (int head = 0; head < kTileHeads; head += kQueryStageRows) {
      gatherer.template load_heads<kQueryStageRows>(q, item, arguments.first_head(item) + head, 0,
                                                    kLatentBoxes);
    }
    // An empty list takes one step, in which every key is masked.
    gatherer.template load_keys<kKeys>(item, max(arguments.length_of(item), 1), 0);
  }
}

// Neighbouring lanes swap pairs, so that each row's stores fill whole sectors.
template <class T, int Columns>
__device__ __forceinline__ void store_result(const SparseArguments& arguments, uint32_t item,
                                             int first_column, Accumulator<kStep, Columns>& out,
                                             float2 inverse_sums) {
  const Heads& result = arguments.params.out;
  const bool is_odd = lane_index() % 2 == 1;
  const int first_head = arguments.first_head(item) + (warp_in_warpgroup() * kStep) + out.row(0);
  T* row = arguments.heads_of<T>(result, item) + (first_head * LatentShape::kValueWidth) + first_column +
           out.column(0) + (is_odd ? 6 : 0);
#pragma unroll
  for (int i = 0; i < out.kOwnRows; ++i, row += 8 * LatentShape::kValueWidth) {
    const float inverse = i == 0 ? inverse_sums.x : inverse_sums.y;
    const auto rounded_pair = [&](int j) {
      return inverse == 0 ? 0 : ptx::round_pair<T>(out.pair(i, j)[0] * inverse, out.pair(i, j)[1] * inverse);
    };
#pragma unroll
    for (int j = 0; j < out.kOwnPairs; j += 2) {
      const uint32_t first = rounded_pair(j), second = rounded_pair(j + 1);
      const uint32_t other = __shfl_xor_sync(kFullMask, is_odd ? first : second, 1);
      if (first_head + (8 * i) >= arguments.heads) continue;
      __stcs(reinterpret_cast<uint2*>(row + (8 * j)), is_odd ? uint2{other, second} : uint2{first, other});
    }
  }
}

template <class T>
class ScoreWarpgroup {
 public:
  __device__ ScoreWarpgroup(const SparseArguments& arguments, ForwardShared<T>& shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ __forceinline__ void run() {
    for (uint32_t item = blockIdx.x; item < arguments_.items; item += gridDim.x) {
      const int length = arguments_.length_of(item);
      take_queries();
      OnlineSoftmax<T, kStep> softmax(log2_scale(arguments_.params.scale));
      Output out = {};
      Weights p = run_step<true>(softmax, out, {}, length);
      for (int left = length - kKeys; left > 0; left -= kKeys) p = run_step<false>(softmax, out, p, left);
      const float2 inverse_sums = finish(softmax, item);
      issue_values(out, p);
      ptx::wgmma_wait_for<kBoxColumns>(out.values);
      ptx::fence_proxy_async();
      hand_over();
      store_result<T>(arguments_, item, kScoreBox * kBoxColumns, out, inverse_sums);
    }
  }

 private:
  using Scores = Accumulator<kStep, kKeys>;
  using Weights = ptx::RegisterOperand<T, kKeys / kStep>;
  using Output = Accumulator<kStep, kBoxColumns>;
  static constexpr int kRegisterSlices = kRegisterBoxes * kBoxColumns / kStep;
  static constexpr int kOtherSlices = (LatentShape::kWidth / kStep) - kRegisterSlices;

  __device__ __forceinline__ void take_queries() {
    const int first_row = warp_in_warpgroup() * kStep;
    const State own{state_.count + (first_row / kQueryStageRows)};
    const auto& tile = shared_.stages[own.stage()];
    shared_.pipeline.consumer_wait(own);
    load_operand(q_, tile, first_row % kQueryStageRows);
#pragma unroll
    for (int i = 0; i < kOtherSlices; ++i) {
      const uint32_t from = fragment_address(tile, first_row % kQueryStageRows, kRegisterSlices + i);
      ptx::stmatrix(fragment_address(shared_.rest_of_q, first_row, i), ptx::ldmatrix<false>(from).registers);
    }
    ptx::fence_proxy_async();
    sync_warpgroup(0);
    // Its readers stand in for the warps that release a tile of keys.
    if (lane_index() < kQueryStages) shared_.pipeline.empty_barrier(own).arrive();
    state_.count += kQueryStages;
  }

  // Of the tile before the present one.
  __device__ __forceinline__ void issue_values(Output& out, const Weights& p) const {
    const auto& keys = shared_.stages[state_.minus(1).stage()];
    ptx::wgmma_group<kBoxColumns, Weights::kSlices>(out.values, p, keys.along_rows(kScoreBox), 0, true);
  }

  template <bool IsFirst>
  __device__ __forceinline__ Weights run_step(OnlineSoftmax<T, kStep>& softmax, Output& out,
                                              const Weights& last_p, int left) {
    const auto& keys = shared_.stages[state_.stage()];
    Scores scores;
    shared_.pipeline.consumer_wait(state_);
    ptx::fence_proxy_async();  // For these keys, and for the last tile's P.
    if constexpr (!IsFirst) issue_values(out, last_p);
    ptx::wgmma_group<kKeys, kRegisterSlices>(scores.values, q_, keys.along_width(), 0, false);
    ptx::wgmma_group<kKeys, kOtherSlices>(scores.values, shared_.rest_of_q.along_width(),
                                          keys.along_width(0, kRegisterBoxes), 0, true);
    if constexpr (!IsFirst) {
      ptx::wgmma_wait_for<kBoxColumns, 2>(out.values);
      hand_over();
    }
    ptx::wgmma_wait_for<kKeys>(scores.values);
    sync_warpgroup(0);  // All have read what P overwrites.

    if (left < kKeys) {
#pragma unroll
      for (int i = 0; i < Scores::kOwnRows; ++i) scores.mask(i, 0, left, -INFINITY);
    }
    float2 correction{1, 1};
    softmax.update(scores, [&](const float(&factors)[2]) {
      correction = {factors[0], factors[1]};
      out.scale_rows(factors);
    });
    shared_.corrections[tiles_.stage()][own_row_pair()] = correction;
    const auto p = rounded<T>(scores);
    store_transposed(keys.address(kValueBoxes), p);
    state_.advance();
    return p;
  }

  __device__ __forceinline__ void hand_over() {
    shared_.weights_full[tiles_.stage()].arrive();
    tiles_.advance();
  }

  __device__ __forceinline__ float2 finish(OnlineSoftmax<T, kStep>& softmax, uint32_t item) {
    float inverse[2];
    softmax.finish(inverse);
    shared_.inverse_sums[item / gridDim.x % 2][own_row_pair()] = {inverse[0], inverse[1]};
    const bool stores = arguments_.params.statistics != nullptr && Scores::column(0) == 0;
#pragma unroll
    for (int i = 0; i < Scores::kOwnRows; ++i) {
      const int head = arguments_.first_head(item) + (warp_in_warpgroup() * kStep) + Scores::row(i);
      if (stores && head < arguments_.heads) arguments_.statistics_of(item)[head] = softmax.statistics(i);
    }
    return {inverse[0], inverse[1]};
  }

  const SparseArguments& arguments_;
  ForwardShared<T>& shared_;
  ptx::RegisterOperand<T, kRegisterSlices> q_;
  State state_, tiles_;
};

template <class T>
__device__ __forceinline__ void sum_values(const SparseArguments& arguments, ForwardShared<T>& shared) {
  constexpr int kWide = ptx::kMaxWgmmaN, kNarrow = (kScoreBox * kBoxColumns) - kWide;
  State state, tiles;
  for (uint32_t item = blockIdx.x; item < arguments.items; item += gridDim.x) {
    int left = arguments.length_of(item);
    state.count += kQueryStages;
    Accumulator<kStep, kWide> wide = {};
    Accumulator<kStep, kNarrow> narrow = {};
    float2 inverse_sums;
    do {
      const auto& keys = shared.stages[state.stage()];
      shared.weights_full[tiles.stage()].wait(tiles.phase());
      const float2 correction = shared.corrections[tiles.stage()][own_row_pair()];
      if (__any_sync(kFullMask, correction.x != 1 || correction.y != 1)) {
        wide.scale_rows({correction.x, correction.y});
        narrow.scale_rows({correction.x, correction.y});
      }
      const auto p = keys.along_rows(kValueBoxes);
      ptx::wgmma_group<kWide, kKeys / kStep>(wide.values, p, keys.along_rows(), 0, true);
      ptx::wgmma_group<kNarrow, kKeys / kStep>(narrow.values, p, keys.along_rows(kWide / kBoxColumns), 0,
                                               true);
      left -= kKeys;
      if (left <= 0) inverse_sums = shared.inverse_sums[item / gridDim.x % 2][own_row_pair()];
      ptx::wgmma_wait_for<kWide>(wide.values);
      ptx::pin<kNarrow>(narrow.values);
      if (ptx::elect_one()) shared.pipeline.empty_barrier(state).arrive();
      state.advance();
      tiles.advance();
    } while (left > 0);
    store_result<T>(arguments, item, 0, wide, inverse_sums);
    store_result<T>(arguments, item, kWide, narrow, inverse_sums);
  }
}

template <class T>
__global__ void __launch_bounds__(ForwardShared<T>::kThreads, 1)
    sparse_attention_forward(const __grid_constant__ SparseArguments arguments) {
  extern __shared__ __align__(kTileAlignment) std::byte bytes[];
  auto& shared = *reinterpret_cast<ForwardShared<T>*>(bytes);
  const int warpgroup = uniform_warp_index() / kWarpgroupWarps;
  if (threadIdx.x == 0) {
    shared.pipeline.init(kWarpgroupThreads, kWarpgroupWarps);
    for (ptx::Mbarrier& barrier : shared.weights_full) barrier.init(kWarpgroupThreads);
  }
  __syncthreads();
  pdl_sync();

  if (warpgroup == 0) {
    ptx::setmaxnreg_inc<224>();
    ScoreWarpgroup<T>(arguments, shared).run();
  } else if (warpgroup == 1) {
    ptx::setmaxnreg_inc<256>();
    sum_values(arguments, shared);
  } else {
    ptx::setmaxnreg_dec<24>();
    produce(arguments, shared);
  }
}

}  // namespace

void launch_hopper_sparse_attention(Gpu device, const SparseAttentionParams& params, const KeyLists& lists) {
  const SparseArguments arguments(params, lists, divide_up(params.heads_per_group(), kTileHeads));
  visit_among<BFloat16, Half>(params.dtype, [&]<class T>() {
    launch_grid(device, arguments.grid<ForwardShared<T>>(device), sparse_attention_forward<T>, arguments);
  });
}

}  // namespace backreel::detail::gpu
