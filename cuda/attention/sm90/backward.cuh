#pragma once

#include "cuda/attention/launchers.h"
#include "cuda/attention/sm90/backward_producers.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/promotion.cuh"

// Attention's backward on sm_90a, in five GEMMs. A block keeps a tile of keys, and steps through the tiles of
// queries that see them, last first, for each head of the group. Each of two consumer warpgroups has 64 keys:
//
//   S^T = K Q^T,    dP^T = V dY^T,    P^T = exp(S^T),    dS^T = P^T (dP^T - delta),
//   half of the last step's dQ = dS K,    dV += P^T dY,    dK += dS^T Q
//
// dQ needs the dS of both. Since it comes a step late, they need not keep in step, and one's exponentials
// overlap the other's wgmmas. One producer warp loads by TMA, one brings the rows' state, and one for each
// half of dQ adds it to the sum in global memory, in the order of the keys.
namespace backreel::detail::gpu {
namespace attention_sm90 {

template <class Shared>
class BackwardConsumer {
 public:
  __device__ BackwardConsumer(const BackwardArguments& arguments, Shared& shared, int warp)
      : arguments_(arguments), shared_(shared), tile_(shared.tile), warp_(warp) {}

  __device__ __forceinline__ void run() {
    if (tile_.steps > 0) await_keys();
    Gradients gradients;
    const auto stretch = [&](int steps) BACKREEL_INLINE_LAMBDA {
      gradients = {};
      const unsigned end = done() + warp_shuffle(steps, 0);
      for (; done() < end; state_.advance()) run_step(gradients);
    };
    accumulate_with_promotion<kPromotionInterval / kQueries>(tile_.steps, gradients.values, stretch);
    if (done() > 0) {
      QueryGradient dq;
      shared_.ds_done.wait(done() - 1);
      issue_last_dq(dq);
      hand_over<0>(dq);
      ptx::fence_proxy_async();
      shared_.dq_pipeline[half()].empty_barrier(last_square()).arrive();
    }
    // The other warpgroup may still read K, but not these rows of V.
    const AttentionBackwardParams& backward = arguments_.params;
    const SharedTile<T, kWidth> staging = shared_.v.staging(warp());
    tile_.store(part_of(gradients, 0), backward.dv, backward.forward.value_width, kUnbias<T>, warp() * kStep,
                staging);
    tile_.store(part_of(gradients, 1), backward.dk, backward.forward.width,
                static_cast<float>(backward.forward.scale), warp() * kStep, staging);
  }

 private:
  using T = typename Shared::Element;
  using Rows = typename Shared::Rows;
  static constexpr int kWidth = Shared::kWidth, kQueries = Shared::kQueries, kKeys = Shared::kKeys;
  using Scores = Accumulator<kStep, kQueries>;
  using Weights = ptx::RegisterOperand<T, kQueries / kStep>;
  using Gradient = Accumulator<kStep, kWidth>;
  using Gradients = Accumulator<2 * kStep, kWidth>;  // dV and then dK.
  using QueryGradient = Accumulator<kStep, DqSquare::kSide>;

  __device__ unsigned done() const { return state_.count; }
  // The shift gives 0. It keeps the compiler from hoisting what follows from the warp, which would spill.
  __device__ unsigned warp() const { return warp_ + (done() >> 31); }
  __device__ int half() const { return warp() / kWarpgroupWarps; }
  __device__ PipelineState<2> last_square() const { return {done() - 1}; }
  static __device__ Gradient& part_of(Gradients& both, int i) {
    return reinterpret_cast<Gradient*>(both.values)[i];
  }

  // A window may leave out the first keys, and a NaN there must reach nothing.
  __device__ void await_keys() const {
    shared_.keys_full.wait(0);
    const int unseen = tile_.seen_keys.begin - tile_.first_key;
    if (unseen <= 0) return;
#pragma unroll 1
    for (int i = threadIdx.x; i < unseen * (kSwizzleBytes / kPackBytes); i += Shared::kConsumerThreads) {
      for (auto& box : shared_.k.boxes) reinterpret_cast<uint4*>(box)[i] = {};
      for (auto& box : shared_.v.boxes) reinterpret_cast<uint4*>(box)[i] = {};
    }
    ptx::fence_proxy_async();
    ptx::named_barrier_sync<Shared::kConsumerThreads>(1);
  }

  __device__ __forceinline__ void run_step(Gradients& gradients) {
    const auto& q = shared_.q[state_.stage()];
    const auto& dy = shared_.dy[state_.stage()];
    const int first_key = half() * ptx::kWgmmaM;
    Scores s;
    Scores dp;
    shared_.pipeline.consumer_wait(state_);
    ptx::wgmma_group<kQueries, kWidth / kStep>(s.values, shared_.k.along_width(first_key), q.along_width(), 0,
                                               false);
    ptx::wgmma_group<kQueries, kWidth / kStep>(dp.values, shared_.v.along_width(first_key), dy.along_width(),
                                               0, false);
    weigh(s, dp, shared_.rows[state_.stage()]);
    const Weights p = rounded<T>(s);
    const Weights ds = rounded<T>(dp);

    // The stores are better hidden behind the wgmmas, but ptxas spills there if the step is long.
    constexpr bool kStoresFirst = kQueries > 64;
    if constexpr (kStoresFirst) store_ds(ds);
    QueryGradient dq;
    issue_last_dq(dq);
    ptx::wgmma_group<kWidth, Weights::kSlices>(part_of(gradients, 0).values, p, dy.along_rows(), 0, true);
    ptx::wgmma_group<kWidth, Weights::kSlices>(part_of(gradients, 1).values, ds, q.along_rows(), 0, true);
    if constexpr (!kStoresFirst) store_ds(ds);
    hand_over<2>(dq);
    ptx::fence_proxy_async();
    shared_.ds_done.arrive();
    if (done() > 0) shared_.dq_pipeline[half()].empty_barrier(last_square()).arrive();
    ptx::wgmma_wait_for<2 * kWidth>(gradients.values);
    shared_.pipeline.empty_barrier(state_).arrive();
  }

  // Waits for S and dP, and turns them into P and dS.
  __device__ __forceinline__ void weigh(Scores& s, Scores& dp, const Rows& rows) const {
    const unsigned flags = rows.flags;
    ptx::wgmma_wait_for<kQueries, 1>(s.values);
    if (flags != 0) {
      if ((flags & Rows::kNeedsMask) != 0) tile_.mask(s, rows.step, warp() * kStep, -INFINITY);
      if ((flags & Rows::kHasLargeMax) != 0) subtract_large_maxes(s, rows.step);
    }
    const float scale = log2_scale(arguments_.params.forward.scale);
    s.for_each_pair([&](int /*i*/, int j, float* two) {
      const float4 offsets = Rows::own(rows.offsets, j / 2);
      two[0] = ptx::ex2(fmaf(two[0], scale, j % 2 == 0 ? offsets.x : offsets.z));
      two[1] = ptx::ex2(fmaf(two[1], scale, j % 2 == 0 ? offsets.y : offsets.w));
    });
    // The last step's dQ needs this wait. Here its branch also keeps ptxas from waiting for dP any sooner.
    ptx::pin<kQueries>(s.values);
    shared_.ds_done.wait(done() - 1);
    ptx::wgmma_wait_for<kQueries>(dp.values);
    dp.for_each_pair([&](int i, int j, float* two) {
      const float4 deltas = Rows::own(rows.deltas, j / 2);
      two[0] = s.pair(i, j)[0] * fmaf(two[0], kUnbias<T>, j % 2 == 0 ? -deltas.x : -deltas.z);
      two[1] = s.pair(i, j)[1] * fmaf(two[1], kUnbias<T>, j % 2 == 0 ? -deltas.y : -deltas.w);
    });
  }

  __device__ __forceinline__ void subtract_large_maxes(Scores& s, Step step) const {
    const RowState* rows =
        arguments_.workspace.rows + tile_.row_of(arguments_.params.forward, step) + Scores::column(0);
    const int count = tile_.seeing_any.end - step.first_query - Scores::column(0);
#pragma unroll
    for (int e = 0; e < 2 * Scores::kOwnPairs; ++e) {
      const int row = (e / 2 * 8) + (e % 2);
      const float large_max = row < count ? rows[row].large_max : 0;
      s.pair(0, e / 2)[e % 2] -= large_max;
      s.pair(1, e / 2)[e % 2] -= large_max;
    }
  }

  __device__ __forceinline__ void store_ds(const Weights& ds) const {
    const uint32_t own = shared_.ds[done() % 2].address() +
                         swizzled_offset((warp() * kStep) + (lane_index() % kStep), lane_index() / kStep);
#pragma unroll
    for (int n = 0; n < Weights::kSlices; ++n) {
      ptx::stmatrix((own ^ (n % 4 * 2 * kPackBytes)) + (n / 4 * kKeys * kSwizzleBytes),
                    ds.slices[n].registers);
    }
  }

  // In the first step its result is unused. A branch would make ptxas serialise the wgmmas.
  __device__ __forceinline__ void issue_last_dq(QueryGradient& dq) const {
    ptx::wgmma_group<DqSquare::kSide, kKeys / kStep>(
        dq.values, shared_.ds[(done() - 1) % 2].along_rows(Shared::first_dq_query(half()) / kBoxColumns),
        shared_.k.along_rows(Shared::dq_box(half())), 0, false);
  }

  // Gives dQ to its producer warp. The last block in turn instead gets the sum so far, and writes the result.
  template <int Pending>
  __device__ __forceinline__ void hand_over(QueryGradient& dq) const {
    DqSquare& square = shared_.dq[half()][last_square().stage()];
    if (done() > 0) shared_.dq_pipeline[half()].consumer_wait(last_square());
    const bool is_last = done() > 0 && tile_.is_last(shared_.dq_step[half()][last_square().stage()]);
    ptx::wgmma_wait_for<DqSquare::kSide, Pending>(dq.values);
    if (done() == 0) return;
    if (!is_last) {
      return dq.for_each_pair([&](int i, int j, const float* two) { square.own(i, j) = {two[0], two[1]}; });
    }

    const Step step = shared_.dq_step[half()][last_square().stage()];
    if (!tile_.is_first(step)) {
      dq.for_each_pair([&](int i, int j, float* two) {
        const float2 earlier = square.own(i, j);
        two[0] += earlier.x;
        two[1] += earlier.y;
      });
    }
    const int first_query =
        step.first_query + Shared::first_dq_query(half()) + (warp() % kWarpgroupWarps * kStep);
    tile_.store_dq(dq, arguments_.params, {first_query, step.head}, Shared::dq_box(half()) * DqSquare::kSide);
  }

  const BackwardArguments& arguments_;
  Shared& shared_;
  const decltype(Shared::tile)& tile_;
  int warp_;
  PipelineState<Shared::kStages> state_;
};

template <class T, int Shape>
__global__ void __launch_bounds__(BackwardShared<T, Shape>::kThreads, 1)
    attention_backward(const __grid_constant__ BackwardArguments arguments) {
  using Shared = BackwardShared<T, Shape>;
  extern __shared__ __align__(kTileAlignment) std::byte bytes[];
  auto& shared = *reinterpret_cast<Shared*>(bytes);
  const int warp = uniform_warp_index();
  if (threadIdx.x == kWarpThreads) {
    for (const HeadsMap* heads : {&arguments.k, &arguments.v, &arguments.q, &arguments.dy}) {
      ptx::prefetch_tensor_map(heads->map);
    }
    shared.pipeline.init(1 + kWarpThreads, Shared::kConsumerThreads);
    shared.keys_full.init(1);
    shared.ds_done.init(Shared::kConsumerThreads);
    for (auto& pipeline : shared.dq_pipeline) pipeline.init(1, kWarpgroupThreads);
    ptx::fence_proxy_async();
  }
  pdl_sync();
  if (threadIdx.x == 0) shared.tile.take_next(arguments.params, arguments.workspace, arguments.key_tiles);
  __syncthreads();
  if (shared.tile.keys <= 0) return;

  constexpr int kProducerRegisters = 24;
  if (warp < Shared::kConsumerWarps) {
    ptx::setmaxnreg_inc<consumer_registers(Shared::kWarpgroups, kProducerRegisters)>();
    BackwardConsumer<Shared>(arguments, shared, warp).run();
  } else {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    const int role = warp - Shared::kConsumerWarps;
    if (role == Shared::kWarpgroups) {
      load_row_states(arguments, shared);
    } else if (shared.tile.steps > 0 && ptx::elect_one()) {
      role < Shared::kWarpgroups ? pass_on_dq(arguments, shared, role) : load_tiles(arguments, shared);
    }
  }
}

}  // namespace attention_sm90

template <class T>
void launch_hopper_attention_backward(Gpu device, const AttentionBackwardParams& backward,
                                      const BackwardPlan& plan, const BackwardWorkspace& workspace) {
  using namespace attention_sm90;
  const AttentionParams& params = backward.forward;
  visit_shape<kHopperBackwardShapes.size()>(*plan.shape, [&]<int Shape>() {
    using Shared = BackwardShared<T, Shape>;
    const auto of_queries = [&](const Heads& x, int64_t width) {
      return HeadsMap::of<T>(x, {params.queries, params.heads, width}, Shared::kQueries);
    };
    const auto of_keys = [&](const Heads& x, int64_t width) {
      return HeadsMap::of<T>(x, {params.keys, params.groups, width}, Shared::kKeys);
    };
    const Grid grid{.blocks = plan.key_tiles.count(),
                    .threads = Shared::kThreads,
                    .shared_bytes = sizeof(Shared),
                    .pdl = true};
    launch_grid(device, grid, attention_backward<T, Shape>,
                {.q = of_queries(params.q, params.width),
                 .k = of_keys(params.k, params.width),
                 .v = of_keys(params.v, params.value_width),
                 .dy = of_queries(backward.dy, params.value_width),
                 .params = backward,
                 .workspace = workspace,
                 .key_tiles = plan.key_tiles});
  });
}

}  // namespace backreel::detail::gpu
