#pragma once

#include "cuda/attention/key_tile.cuh"
#include "cuda/attention/launchers.h"
#include "cuda/attention/sm80/gemms.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/mbarrier.cuh"
#include "cuda/primitives/promotion.cuh"

// Attention's backward on mma.sync, in five GEMMs. A block keeps a tile of keys, and steps through the tiles
// of queries that see them, last first, for each head of the group. Its warps work in pairs on the same keys:
//
//   the dV warp:  S^T = K Q^T,    P^T = exp(S^T),            dV += P^T dY,  its part of the last step's dQ
//   the dK warp:  its part of the last step's dQ,  dP^T = V dY^T,  dS^T = P^T (dP^T - delta),  dK += dS^T Q
//
// With one accumulator each, a warp has twice the keys, which halves the reads of Q and dY from shared
// memory. And the two are out of step, so that one's exponentials overlap the other's MMAs.
//
// dQ = dS K is a sum over blocks. They add to it in global memory, in the order of their keys, each waiting
// for its turn.
namespace backreel::detail::gpu {
namespace attention_sm80 {

template <class T, int Shape>
class Backward {
 public:
  static constexpr int kWidth = kBackwardShapes[Shape].width;
  static constexpr int kPairs = BackwardShape::kWarpPairs;
  static constexpr int kWarpKeys = kBackwardShapes[Shape].warp_keys;
  static constexpr int kKeys = kBackwardShapes[Shape].keys();
  static constexpr int kQueries = kBackwardShapes[Shape].queries;
  static constexpr int kThreads = 2 * kPairs * kWarpThreads;

  struct Shared {
    T k[kKeys][kWidth], v[kKeys][kWidth];
    T q[2][kQueries][kWidth], dy[2][kQueries][kWidth];
    // P^T and then dS^T, fragment by fragment.
    uint32_t weights[2][kKeys / kStep][kQueries / kStep][4][kWarpThreads];
    RowState rows[2][kQueries];
    KeyTile<T, kKeys, kQueries> tile;
    ptx::Mbarrier p_ready[kPairs];  // Each step is a phase.
  };
  static_assert(sizeof(Shared) <= kBackwardShapes[Shape].shared_bytes());

  __device__ Backward(const AttentionBackwardParams& params, const BackwardWorkspace& workspace,
                      Shared& shared)
      : backward_(params),
        params_(params.forward),
        workspace_(workspace),
        shared_(shared),
        tile_(shared.tile) {}

  __device__ void run() {
    Step step{tile_.first_step_query, 0};
    Step last{};
    if (tile_.steps > 0) {
      load_keys();
      load_queries(step, 0);
    }

    int done = 0;
    Gradient gradient;
    accumulate_with_promotion<kPromotionInterval / kQueries>(tile_.steps, gradient.values, [&](int length) {
      gradient = {};
      for (const int end = done + length; done < end; ++done) {
        const int stage = done % 2;
        ptx::cp_async_wait<0>();
        if (done > 0) await_turn(last);
        __syncthreads();
        if (done > 1) pass_turn(last, 1);
        if (done + 1 < tile_.steps) load_queries(tile_.after(step), 1 - stage);
        prefetch_dq(step);

        if (!has_dv() && done > 0) add_to_dq(last, 1 - stage);
        Scores scores;
        multiply_transposed(scores, own_keys(), tile(has_dv() ? shared_.q[stage] : shared_.dy[stage]));
        Weights weights;
        has_dv() ? make_p(weights, scores, step, stage) : make_ds(weights, scores, stage);
        add_product<kQueries>(
            gradient, [&](int key, int query) { return weights[key / kStep][query / kStep]; },
            tile(has_dv() ? shared_.dy[stage] : shared_.q[stage]));
        if (has_dv() && done > 0) add_to_dq(last, 1 - stage);
        last = step;
        step = tile_.after(step);
      }
    });
    if (done > 0) {
      await_turn(last);
      __syncthreads();
      add_to_dq(last, (done - 1) % 2);
      __syncthreads();
      pass_turn(last, 0);
    }
    tile_.store(gradient, has_dv() ? backward_.dv : backward_.dk,
                has_dv() ? params_.value_width : params_.width,
                has_dv() ? kUnbias<T> : static_cast<float>(params_.scale), pair() * kWarpKeys, own_keys());
  }

 private:
  using Tile = SharedTile<T, kWidth>;
  using Scores = Accumulator<kWarpKeys, kQueries>;
  using Weights = ptx::Fragment[kWarpKeys / kStep][kQueries / kStep];
  using Gradient = Accumulator<kWarpKeys, kWidth>;
  // A warp's part of dQ, as square as can be.
  static constexpr int kDqElements = kQueries * kWidth / (2 * kPairs);
  static constexpr int kDqColumns = std::min(32, kDqElements / kStep);
  static constexpr int kDqRows = kDqElements / kDqColumns;
  using QueryGradient = Accumulator<kDqRows, kDqColumns>;

  __device__ bool has_dv() const { return warp_ < kPairs; }
  __device__ int pair() const { return warp_ % kPairs; }
  static __device__ Tile tile(const void* rows) { return {ptx::shared_address(rows)}; }
  __device__ Tile own_keys() const {
    return tile(has_dv() ? shared_.k : shared_.v).from_row(pair() * kWarpKeys);
  }

  __device__ void load_keys() const {
    const int first_key = tile_.first_key;
    const auto load = [&](Tile to, const Heads& source, int width) {
      to.template load<kKeys, kThreads>(tile_.seen_keys.begin - first_key, tile_.seen_keys.end - first_key,
                                        width, tile_.problem.template at<T>(source, first_key, tile_.group),
                                        source.token_stride);
    };
    load(tile(shared_.k), params_.k, params_.width);
    load(tile(shared_.v), params_.v, params_.value_width);
  }

  // Rows that see none of the keys are zeros, and so add nothing.
  __device__ void load_queries(Step step, int stage) const {
    const Span rows{tile_.seeing_any.begin - step.first_query, tile_.seeing_any.end - step.first_query};
    const T* q = tile_.q + tile_.offset_in(params_.q, step);
    const T* dy = tile_.dy + tile_.offset_in(backward_.dy, step);
    const RowState* states = workspace_.rows + tile_.row_of(params_, step);
    tile(shared_.q[stage])
        .template load<kQueries, kThreads>(rows.begin, rows.end, params_.width, q, params_.q.token_stride);
    tile(shared_.dy[stage])
        .template load<kQueries, kThreads>(rows.begin, rows.end, params_.value_width, dy,
                                           backward_.dy.token_stride);
    if (const int row = threadIdx.x; row < kQueries) {
      ptx::cp_async(ptx::shared_address(&shared_.rows[stage][row]), states + row,
                    rows.contains(row) ? 3 * sizeof(float) : 0);
    }
    ptx::cp_async_commit();
  }

  __device__ auto& own_weights(int stage, int m, int n) const {
    return shared_.weights[stage][(pair() * kWarpKeys / kStep) + m][n];
  }
  __device__ void publish(const ptx::Fragment& fragment, int stage, int m, int n) const {
#pragma unroll
    for (int r = 0; r < 4; ++r) own_weights(stage, m, n)[r][lane_index()] = fragment.registers[r];
  }

  __device__ void make_p(Weights& weights, Scores& scores, Step step, int stage) const {
    const float scale = log2_scale(params_.scale);
    scores.for_each_pair([&](int /*i*/, int j, float* two) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const RowState& row = shared_.rows[stage][Scores::column(j) + e];
        two[e] = ptx::ex2(fmaf(two[e] - row.large_max, scale, row.offset));
      }
    });
    if (tile_.needs_mask(step)) tile_.mask(scores, step, pair() * kWarpKeys, 0);
#pragma unroll
    for (int n = 0; n < kQueries / kStep; ++n) {
#pragma unroll
      for (int m = 0; m < kWarpKeys / kStep; ++m) {
        weights[m][n] = scores.template rounded<T>(m * kStep, n * kStep);
        publish(weights[m][n], stage, m, n);
      }
    }
    shared_.p_ready[pair()].arrive();
  }

  __device__ void make_ds(Weights& weights, Scores& dp, int stage) const {
    dp.for_each_pair([&](int /*i*/, int j, float* two) {
#pragma unroll
      for (int e = 0; e < 2; ++e)
        two[e] = fmaf(two[e], kUnbias<T>, -shared_.rows[stage][Scores::column(j) + e].delta);
    });
    shared_.p_ready[pair()].wait(stage);
#pragma unroll
    for (int n = 0; n < kQueries / kStep; ++n) {
#pragma unroll
      for (int m = 0; m < kWarpKeys / kStep; ++m) {
        const auto [p] =
            ptx::ldmatrix<false>(ptx::shared_address(own_weights(stage, m, n)) + (lane_index() * kPackBytes));
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const float* two = dp.pair((2 * m) + (r % 2), (2 * n) + (r / 2));
          const float2 factors = ptx::widen_pair<T>(p[r]);
          weights[m][n].registers[r] = ptx::round_pair<T>(factors.x * two[0], factors.y * two[1]);
        }
      }
    }
    __syncwarp();
#pragma unroll
    for (int n = 0; n < kQueries / kStep; ++n) {
#pragma unroll
      for (int m = 0; m < kWarpKeys / kStep; ++m) publish(weights[m][n], stage, m, n);
    }
  }

  // Before a barrier. The block before is usually some steps ahead, so that one read covers them all.
  __device__ void await_turn(Step step) const {
    if (threadIdx.x != kThreads - 1 || tile_.is_first(step)) return;
    const unsigned number = tile_.number_of(step);
    if (tile_.progress_before < number) tile_.progress_before = ptx::wait_acquire(tile_.progress - 1, number);
  }

  // After a barrier, when dQ is written up to so many steps before this one.
  __device__ void pass_turn(Step step, int steps_before) const {
    if (threadIdx.x != kThreads - 1 - kWarpThreads || tile_.is_last_before == INT_MAX) return;
    ptx::store_release(tile_.progress, tile_.number_of(step) - steps_before);
  }

  // As [width / 16, rows, 16], so that a warp's access to 8 rows is contiguous.
  __device__ float* partial_dq(Step step, int row, int column) const {
    return workspace_.dq +
           ((((column / kStep) * workspace_.row_count) + tile_.row_of(params_, step) + row) * kStep);
  }

  // A line of the cache has two rows.
  __device__ void prefetch_dq(Step step) const {
    constexpr int kLines = kQueries / 2;
    const int row = threadIdx.x % kLines * 2;
    if (threadIdx.x >= kLines * kWidth / kStep || tile_.is_first(step) ||
        step.first_query + row >= tile_.seeing_queries.end)
      return;
    ptx::prefetch_l2(partial_dq(step, row, threadIdx.x / kLines * kStep));
  }

  // The first block in turn has nothing to read, and the last writes the result.
  __device__ void add_to_dq(Step step, int stage) const {
    constexpr int kOwnRows = QueryGradient::kOwnRows;
    constexpr int kSquares = kDqColumns / kStep;
    const int first_row = warp_ / (kWidth / kDqColumns) * kDqRows;
    const int first_column = warp_ % (kWidth / kDqColumns) * kDqColumns;
    const Span rows{tile_.seeing_queries.begin - step.first_query - first_row,
                    tile_.seeing_queries.end - step.first_query - first_row};
    const auto has_row = [&](int i) { return rows.contains(QueryGradient::row(i)); };
    // A lane's two pairs of each 16 columns are adjacent there.
    float4* own = reinterpret_cast<float4*>(partial_dq(step, first_row, first_column)) + lane_index();
    const auto partial = [&](int i, int n) {
      return own + (n * workspace_.row_count * 4) + (i * kWarpThreads);
    };

    float4 earlier[kOwnRows][kSquares] = {};
#pragma unroll
    for (int i = 0; i < kOwnRows * kSquares; ++i) {
      if (!tile_.is_first(step) && has_row(i / kSquares))
        earlier[i / kSquares][i % kSquares] = __ldcg(partial(i / kSquares, i % kSquares));
    }
    // Transposing a fragment also swaps its second and third matrices.
    const int lane = lane_index();
    const uint32_t own_line =
        ptx::shared_address(shared_.weights[stage][0][first_row / kStep][(lane / 8 % 2 * 2) + (lane / 16)]) +
        (lane % 8 * kPackBytes);
    QueryGradient dq = {};
    add_product<kKeys>(
        dq,
        [&](int row, int key) {
          return ptx::ldmatrix<true>(own_line + (((key * kQueries) + (row * kStep)) * sizeof(T)));
        },
        tile(shared_.k), first_column);

    dq.for_each_pair([&](int i, int j, float* two) {
      two[0] += j % 2 == 0 ? earlier[i][j / 2].x : earlier[i][j / 2].z;
      two[1] += j % 2 == 0 ? earlier[i][j / 2].y : earlier[i][j / 2].w;
    });
    if (!tile_.is_last(step)) {
      dq.for_each_pair([&](int i, int j, const float* two) {
        if (j % 2 == 0 && has_row(i))
          __stcg(partial(i, j / 2), {two[0], two[1], dq.pair(i, j + 1)[0], dq.pair(i, j + 1)[1]});
      });
      return;
    }
    tile_.store_dq(dq, backward_, {step.first_query + first_row, step.head}, first_column);
  }

  const AttentionBackwardParams& backward_;
  const AttentionParams& params_;
  const BackwardWorkspace& workspace_;
  Shared& shared_;
  KeyTile<T, kKeys, kQueries>& tile_;
  int warp_ = uniform_warp_index();
};

template <class T, int Shape>
__global__ void __launch_bounds__(Backward<T, Shape>::kThreads, BackwardShape::kBlocksPerSm)
    attention_backward(const __grid_constant__ AttentionBackwardParams params,
                       const __grid_constant__ BackwardWorkspace workspace,
                       const __grid_constant__ TileSlots key_tiles) {
  extern __shared__ __align__(128) std::byte bytes[];
  auto& shared = *reinterpret_cast<Backward<T, Shape>::Shared*>(bytes);
  pdl_sync();
  if (threadIdx.x == 0) {
    for (ptx::Mbarrier& barrier : shared.p_ready) barrier.init(kWarpThreads);
    shared.tile.take_next(params, workspace, key_tiles);
  }
  __syncthreads();
  if (shared.tile.keys > 0) Backward<T, Shape>(params, workspace, shared).run();
}

}  // namespace attention_sm80

template <class T>
void launch_portable_attention_backward(Gpu device, const AttentionBackwardParams& backward,
                                        const BackwardPlan& plan, const BackwardWorkspace& workspace) {
  using namespace attention_sm80;
  visit_shape<kBackwardShapes.size()>(*plan.shape, [&]<int Shape>() {
    const Grid grid{.blocks = plan.key_tiles.count(),
                    .threads = Backward<T, Shape>::kThreads,
                    .shared_bytes = static_cast<size_t>(kBackwardShapes[Shape].shared_bytes()),
                    .pdl = true};
    launch_grid(device, grid, attention_backward<T, Shape>, backward, workspace, plan.key_tiles);
  });
}

}  // namespace backreel::detail::gpu
