#pragma once

#include "cuda/attention/launchers.h"
#include "cuda/attention/online_softmax.cuh"
#include "cuda/attention/sm90/operands.cuh"
#include "cuda/primitives/pipeline.cuh"
#include "cuda/primitives/promotion.cuh"

// Attention's forward on sm_90a, after FlashAttention-3: a persistent, warp-specialized kernel. One producer
// thread takes tiles of rows from a counter, and loads Q, K and V by TMA. Each consumer warpgroup takes 64 of
// the rows through their keys. It issues S = Q K^T for one step together with O += P V for the one before,
// and turns S into P while the second GEMM, and the other warpgroups', run.
namespace backreel::detail::gpu {
namespace attention_sm90 {

struct ForwardArguments {
  HeadsMap q, k, v;
  AttentionParams params;
  ForwardSchedule schedule;
  int heads;             // Of a group.
  int heads_reciprocal;  // Times 2^16, which divides a tile's rows exactly.
  unsigned long long* tile_counter;
};

// A tile as the consumers need it. Its tokens and keys count from its first.
struct Work {
  QueryTile tile;
  int first_token;
  int rows, keys;  // No rows means that there are no more tiles.
  int first_diagonal, end_diagonal;
};

template <class T, int Shape>
struct ForwardShared {
  static constexpr int kWidth = kHopperForwardShapes[Shape].width;
  static constexpr int kWarpgroups = kHopperForwardShapes[Shape].warpgroups;
  static constexpr int kRows = kHopperForwardShapes[Shape].rows();
  static constexpr int kKeys = kHopperForwardShapes[Shape].keys;
  static constexpr int kStages = kHopperForwardShapes[Shape].stages;
  static constexpr int kConsumerWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = 32;
  static constexpr int kConsumerRegisters = consumer_registers(kWarpgroups, kProducerRegisters);

  Boxes<T, kRows, kWidth> q[2];
  Boxes<T, kKeys, kWidth> k[kStages], v[kStages];
  Work work[2];
  Pipeline<2> q_pipeline;  // For `work` too.
  Pipeline<kStages> k_pipeline, v_pipeline;
};

template <class Shared>
__device__ __forceinline__ void produce(const ForwardArguments& arguments, Shared& shared) {
  const auto tiles = static_cast<uint32_t>(arguments.schedule.blocks());
  PipelineState<2> q_state;
  PipelineState<Shared::kStages> state;
  uint32_t index = blockIdx.x;
  // The next tile is taken once this one's last loads are under way, since their lengths differ. Who computes
  // a tile has no effect on its bits.
  for (; index < tiles; index = gridDim.x + static_cast<uint32_t>(atomicAdd(arguments.tile_counter, 1))) {
    ptx::Mbarrier& q_full = shared.q_pipeline.producer_acquire(q_state);
    Work& work = shared.work[q_state.stage()];
    work.tile = arguments.schedule.find(arguments.params, index);
    asm volatile("" ::: "memory");  // Reading it back spares the registers that this warp lacks.
    const QueryTile& tile = work.tile;
    if (tile.rows.size() <= 0) continue;
    const int token = static_cast<uint32_t>(tile.rows.begin) / arguments.heads;
    const auto keys = static_cast<int>(tile.keys.size());
    const auto diagonal = [&](int64_t of_sequence) {
      return static_cast<int>(Range{-Shared::kRows, keys}.clamp(of_sequence + token - tile.keys.begin));
    };
    work.first_token = token;
    work.rows = static_cast<int>(tile.rows.size());
    work.keys = keys;
    work.first_diagonal = diagonal(tile.problem.diagonals.begin);
    work.end_diagonal = diagonal(tile.problem.diagonals.end);

    const auto start = static_cast<int>(tile.problem.start);
    const auto batch = static_cast<int>(tile.problem.batch);
    const auto group = static_cast<int>(tile.group);
    const int first_key = start + static_cast<int>(tile.keys.begin);
    const HeadsPlace queries{batch, group * arguments.heads, start + token,
                             start + static_cast<int>(tile.problem.queries)};
    ptx::fence_proxy_async();  // Consumers staged their results there.
    q_full.arrive_expect_tx(arguments.schedule.tiles.tile_rows * Shared::kWidth * 2);
    shared.q[q_state.stage()].load(arguments.q, queries, q_full);
    q_state.advance();

    const HeadsPlace place{batch, group, first_key, first_key + keys};
    const auto first_k = arguments.k.coordinates(place), first_v = arguments.v.coordinates(place);
    for (int done = 0; done < keys; done += Shared::kKeys) {
      const auto load = [&](auto& pipeline, auto& stages, const HeadsMap& map, const auto& first) {
        ptx::Mbarrier& full = pipeline.producer_acquire(state);
        full.arrive_expect_tx(sizeof(stages[0]));
        stages[state.stage()].load(map, first, done, full);
      };
      load(shared.k_pipeline, shared.k, arguments.k, first_k);
      load(shared.v_pipeline, shared.v, arguments.v, first_v);
      state.advance();
    }
  }
  // One index is taken after each tile. The block that took the last resets the counter for the next launch.
  if (index == gridDim.x + tiles - 1) *arguments.tile_counter = 0;
  ptx::Mbarrier& q_full = shared.q_pipeline.producer_acquire(q_state);
  shared.work[q_state.stage()].rows = 0;
  q_full.arrive();
}

template <class T, int Shape>
class ForwardConsumer {
 public:
  using Shared = ForwardShared<T, Shape>;

  __device__ ForwardConsumer(const ForwardArguments& arguments, Shared& shared, int warp)
      : arguments_(arguments), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    for (;; q_state_.advance()) {
      shared_.q_pipeline.consumer_wait(q_state_);
      if (work().rows == 0) break;
      run_tile();
    }
  }

 private:
  static constexpr int kWidth = Shared::kWidth, kKeys = Shared::kKeys;
  using Scores = Accumulator<kStep, kKeys>;
  using Weights = ptx::RegisterOperand<T, kKeys / kStep>;
  using Output = Accumulator<kStep, kWidth>;
  using Softmax = OnlineSoftmax<T, kStep>;
  using State = PipelineState<Shared::kStages>;

  __device__ const Work& work() const { return shared_.work[q_state_.stage()]; }
  __device__ int first_row() const { return warp_ / kWarpgroupWarps * ptx::kWgmmaM; }
  __device__ int token_of(int row) const { return (row * arguments_.heads_reciprocal) >> 16; }
  // Where the keys that this row sees begin and end.
  __device__ int first_key_of(int row) const { return max(token_of(row) + work().first_diagonal, 0); }
  __device__ int end_key_of(int row) const { return min(token_of(row) + work().end_diagonal, work().keys); }

  __device__ __forceinline__ void run_tile() {
    const int last_row = min(first_row() + ptx::kWgmmaM, work().rows) - 1;
    const bool sees_any = last_row >= first_row() && first_key_of(first_row()) < end_key_of(last_row);
    const int first_step = sees_any ? static_cast<unsigned>(first_key_of(first_row())) / kKeys : 0;
    const int end_step = sees_any ? static_cast<unsigned>(end_key_of(last_row) + kKeys - 1) / kKeys : 0;
    first_unmasked_ = first_key_of((warp_ * kStep) + kStep - 1);
    last_unmasked_ = end_key_of(warp_ * kStep) - kKeys;

    key_ = 0;
    skip_to(first_step * kKeys);
    Softmax softmax(log2_scale(arguments_.params.scale));
    Output out;
    const auto stretch = [&](int steps) BACKREEL_INLINE_LAMBDA {
      if (steps > 0) mainloop(steps, softmax, out);
    };
    softmax.template accumulate<kPromotionInterval / kKeys>(end_step - first_step, out, stretch);
    skip_to(work().keys);

    // The result goes out through Q's memory, once the whole warpgroup has read that.
    ptx::named_barrier_sync<kWarpgroupThreads>(1 + (warp_ / kWarpgroupWarps));
    softmax.store(arguments_.params, arguments_.schedule, work().tile, out,
                  shared_.q[q_state_.stage()].staging(warp_),
                  [&, rows = work().rows, first_token = work().first_token,
                   first_head = static_cast<int>(work().tile.group) * arguments_.heads](int own_row) {
                    const int row = (warp_ * kStep) + own_row;
                    return RowPlace{row < rows, first_token + token_of(row),
                                    first_head + row - (token_of(row) * arguments_.heads)};
                  });
    shared_.q_pipeline.empty_barrier(q_state_).arrive();
  }

  __device__ __forceinline__ void mainloop(int steps, Softmax& softmax, Output& out) {
    Weights p;
    {
      Scores scores;
      shared_.k_pipeline.consumer_wait(state_);
      issue_scores(scores);
      ptx::wgmma_wait_for<kKeys>(scores.values);
      weigh(scores, softmax, [](const auto& /*factors*/) {});
      p = rounded<T>(scores);
      shared_.v_pipeline.consumer_wait(state_);
    }
    for (int step = 1; step < steps; ++step) {
      Scores scores;
      const State last = state_;
      state_.advance();
      shared_.k_pipeline.consumer_wait(state_);
      issue_scores(scores);
      issue_values(out, p, last);
      ptx::wgmma_wait_for<kKeys, 1>(scores.values);
      weigh(scores, softmax, [&](const auto& factors) BACKREEL_INLINE_LAMBDA {
        ptx::wgmma_wait_for<kWidth>(out.values);
        out.scale_rows(factors);
      });
      // The branch in this wait keeps ptxas from moving the next one up, before the exponentials.
      ptx::pin<kKeys>(scores.values);
      shared_.v_pipeline.consumer_wait(state_);
      ptx::wgmma_wait_for<kWidth>(out.values);
      release(shared_.v_pipeline, last);
      p = rounded<T>(scores);
    }
    issue_values(out, p, state_);
    ptx::wgmma_wait_for<kWidth>(out.values);
    release(shared_.v_pipeline, state_);
    state_.advance();
  }

  __device__ __forceinline__ void issue_scores(Scores& scores) const {
    ptx::wgmma_group<kKeys, kWidth / kStep>(scores.values,
                                            shared_.q[q_state_.stage()].along_width(first_row()),
                                            shared_.k[state_.stage()].along_width(), 0, false);
  }

  __device__ __forceinline__ void issue_values(Output& out, const Weights& p, State state) const {
    ptx::wgmma_group<kWidth, Weights::kSlices>(out.values, p, shared_.v[state.stage()].along_rows(), 0, true);
  }

  // Only steps on the edges of the band need a mask.
  __device__ __forceinline__ void weigh(Scores& scores, Softmax& softmax, const auto& rescale) {
    release(shared_.k_pipeline, state_);
    if (key_ < first_unmasked_ || key_ > last_unmasked_) {
#pragma unroll
      for (int i = 0; i < Scores::kOwnRows; ++i) {
        const int row = (warp_ * kStep) + Scores::row(i);
        scores.mask(i, first_key_of(row) - key_, end_key_of(row) - key_, -INFINITY);
      }
    }
    key_ += kKeys;
    softmax.update(scores, rescale);
  }

  // Passes over steps that only other warpgroups' rows see.
  __device__ void skip_to(int key) {
    for (; key_ < key; key_ += kKeys, state_.advance()) {
      shared_.k_pipeline.consumer_wait(state_);
      release(shared_.k_pipeline, state_);
      shared_.v_pipeline.consumer_wait(state_);
      release(shared_.v_pipeline, state_);
    }
  }

  static __device__ void release(auto& pipeline, auto state) {
    if (ptx::elect_one()) pipeline.empty_barrier(state).arrive();
  }

  const ForwardArguments& arguments_;
  Shared& shared_;
  int warp_;
  PipelineState<2> q_state_;
  State state_;
  int key_;                             // The next step's first.
  int first_unmasked_, last_unmasked_;  // All of the warp's rows see all of a step that starts between these.
};

template <class T, int Shape>
__global__ void __launch_bounds__(ForwardShared<T, Shape>::kThreads, 1)
    attention_forward(const __grid_constant__ ForwardArguments arguments) {
  using Shared = ForwardShared<T, Shape>;
  extern __shared__ __align__(kTileAlignment) std::byte bytes[];
  auto& shared = *reinterpret_cast<Shared*>(bytes);
  const int warp = uniform_warp_index();
  if (threadIdx.x == 0) {
    for (const HeadsMap* heads : {&arguments.q, &arguments.k, &arguments.v}) {
      ptx::prefetch_tensor_map(heads->map);
    }
    shared.q_pipeline.init(1, Shared::kConsumerWarps * kWarpThreads);
    shared.k_pipeline.init(1, Shared::kConsumerWarps);
    shared.v_pipeline.init(1, Shared::kConsumerWarps);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  pdl_sync();
  check_lengths(arguments.params);

  if (warp < Shared::kConsumerWarps) {
    ptx::setmaxnreg_inc<Shared::kConsumerRegisters>();
    ForwardConsumer<T, Shape>(arguments, shared, warp).run();
  } else {
    ptx::setmaxnreg_dec<Shared::kProducerRegisters>();
    if (warp == Shared::kConsumerWarps && ptx::elect_one()) produce(arguments, shared);
  }
}

}  // namespace attention_sm90

template <class T>
void launch_hopper_attention(Gpu device, const AttentionParams& params, const ForwardPlan& plan) {
  using namespace attention_sm90;
  visit_shape<kHopperForwardShapes.size()>(*plan.shape, [&]<int Shape>() {
    using Shared = ForwardShared<T, Shape>;
    const auto heads = static_cast<int>(params.heads_per_group());
    const ForwardArguments arguments{
        .q = HeadsMap::of<T>(params.q, {params.queries, params.heads, params.width}, Shared::kRows / heads,
                             heads),
        .k = HeadsMap::of<T>(params.k, {params.keys, params.groups, params.width}, Shared::kKeys),
        .v = HeadsMap::of<T>(params.v, {params.keys, params.groups, params.value_width}, Shared::kKeys),
        .params = params,
        .schedule = plan.schedule,
        .heads = heads,
        .heads_reciprocal = (65536 / heads) + 1,
        .tile_counter = counters_of(device).tiles};
    const Grid grid{.blocks = std::min(plan.schedule.blocks(), plan.resident_blocks),
                    .threads = Shared::kThreads,
                    .shared_bytes = sizeof(Shared),
                    .pdl = true};
    launch_grid(device, grid, attention_forward<T, Shape>, arguments);
  });
}

}  // namespace backreel::detail::gpu
