#pragma once

#include "cuda/attention/launchers.h"
#include "cuda/attention/online_softmax.cuh"
#include "cuda/attention/sm80/gemms.cuh"

// Attention's forward on mma.sync, after FlashAttention-2. A block takes a tile of rows through its keys,
// which arrive by cp.async one step ahead. Each warp has rows of its own, or in decoding keys of its own, so
// scores and weights stay in its registers.
namespace backreel::detail::gpu {
namespace attention_sm80 {

template <class T, int Shape>
class Forward {
 public:
  static constexpr int kWidth = kForwardShapes[Shape].width;
  static constexpr int kWarpRows = kForwardShapes[Shape].warp_rows;
  static constexpr int kRows = kForwardShapes[Shape].rows();
  static constexpr int kWarpKeys = kForwardShapes[Shape].warp_keys;
  static constexpr int kKeys = kForwardShapes[Shape].keys();
  static constexpr bool kDividesKeys = kForwardShapes[Shape].is_for_decoding;
  static constexpr int kThreads = ForwardShape::kWarps * kWarpThreads;
  static constexpr int kTileBytes = (kRows + (4 * kKeys)) * kWidth * sizeof(T);
  static_assert(kTileBytes + sizeof(QueryTile) <= kForwardShapes[Shape].shared_bytes());
  static_assert(ForwardSchedule::kSplitStep % kKeys == 0);

  __device__ Forward(const AttentionParams& params, const QueryTile& tile, uint32_t shared)
      : params_(params), tile_(tile), heads_(params.heads_per_group()), q_{shared} {
    const Range tokens{token_of(first_own_row()), token_of(first_own_row() + kWarpRows - 1) + 1};
    unmasked_begin_ = static_cast<int>(tile.problem.keys_of_all(tokens).begin);
    unmasked_end_ = static_cast<int>(tile.problem.keys_of_all(tokens).end);
  }

  static __device__ void prefetch_keys(const AttentionParams& params, const QueryTile& tile) {
    const int64_t key = tile.keys.begin + threadIdx.x;
    if (threadIdx.x >= kKeys || key >= tile.keys.end) return;
    for (int column = 0; column < kWidth; column += kCacheLineBytes / sizeof(T)) {
      if (column < params.width) ptx::prefetch_l2(tile.problem.at<T>(params.k, key, tile.group) + column);
      if (column < params.value_width)
        ptx::prefetch_l2(tile.problem.at<T>(params.v, key, tile.group) + column);
    }
  }

  __device__ void run(const ForwardSchedule& schedule) {
    const auto keys = static_cast<int>(tile_.keys.size());
    if (keys > 0) {
      load_keys(0, 0);
      load_queries();
    }
    OnlineSoftmax<T, kWarpRows> softmax(log2_scale(params_.scale));
    Output out;
    int done = 0;
    softmax.template accumulate<kPromotionInterval>(keys, out, [&](int length) {
      for (const int end = done + length; done < end; done += kKeys) {
        const int stage = done / kKeys % 2;
        ptx::cp_async_commit();
        ptx::cp_async_wait<0>();
        __syncthreads();
        if (done + kKeys < keys) load_keys(1 - stage, done + kKeys);

        Scores scores;
        multiply_transposed(scores, own_queries(), k(stage).from_row(first_own_key()));
        mask(scores, static_cast<int>(tile_.keys.begin) + done + first_own_key());
        softmax.update(scores, [&](const auto& factors) { out.scale_rows(factors); });
        add_product<kWarpKeys>(
            out, [&](int row, int key) { return scores.template rounded<T>(row, key); },
            v(stage).from_row(first_own_key()));
      }
    });
    if constexpr (kDividesKeys) {
      softmax.template merge_warps<ForwardShape::kWarps>(out, __cvta_shared_to_generic(k(0).address));
      if (warp_index() > 0) return;
    }
    softmax.store(params_, schedule, tile_, out, own_queries(), [&](int own_row) {
      const int row = first_own_row() + own_row;
      return RowPlace{row < static_cast<int>(tile_.rows.size()), token_of(row), head_of(row)};
    });
  }

 private:
  using Tile = SharedTile<T, kWidth>;
  using Scores = Accumulator<kWarpRows, kWarpKeys>;
  using Output = Accumulator<kWarpRows, kWidth>;

  __device__ Tile k(int stage) const { return q_.from_row(kRows + (2 * stage * kKeys)); }
  __device__ Tile v(int stage) const { return k(stage).from_row(kKeys); }
  __device__ Tile own_queries() const { return q_.from_row(first_own_row()); }

  // Rows count from the tile's first.
  static __device__ int first_own_row() { return kDividesKeys ? 0 : warp_index() * kWarpRows; }
  static __device__ int first_own_key() { return kDividesKeys ? warp_index() * kWarpKeys : 0; }
  __device__ int token_of(int row) const { return (static_cast<uint32_t>(tile_.rows.begin) + row) / heads_; }
  __device__ int head_of(int row) const {
    return (static_cast<int>(tile_.group) * heads_) +
           ((static_cast<uint32_t>(tile_.rows.begin) + row) % heads_);
  }

  __device__ void load_queries() const {
    q_.template gather<kRows, kThreads>(0, tile_.rows.size(), params_.width, [&](int row) {
      return tile_.problem.at<T>(params_.q, token_of(row), head_of(row));
    });
  }

  __device__ void load_keys(int stage, int done) const {
    const int count = static_cast<int>(tile_.keys.size()) - done;
    const auto load = [&](Tile tile, const Heads& source, int width) {
      const T* first = tile_.problem.at<T>(source, tile_.keys.begin + done, tile_.group);
      tile.template load<kKeys, kThreads>(0, count, width, first, source.token_stride);
    };
    load(k(stage), params_.k, params_.width);
    load(v(stage), params_.v, params_.value_width);
  }

  __device__ void mask(Scores& scores, int first_key) const {
    if (first_key >= unmasked_begin_ && first_key + kWarpKeys <= unmasked_end_) return;
#pragma unroll
    for (int i = 0; i < Scores::kOwnRows; ++i) {
      const int token = token_of(first_own_row() + Scores::row(i));
      const Range seen = tile_.problem.keys_of({token, token + 1});
      scores.mask(i, seen.begin - first_key, seen.end - first_key, -INFINITY);
    }
  }

  const AttentionParams& params_;
  const QueryTile& tile_;
  uint32_t heads_;
  Tile q_;
  int unmasked_begin_, unmasked_end_;  // The keys that all of the warp's rows see.
};

template <class T, int Shape>
__global__ void __launch_bounds__(Forward<T, Shape>::kThreads, ForwardShape::kBlocksPerSm)
    attention_forward(const __grid_constant__ AttentionParams params,
                      const __grid_constant__ ForwardSchedule schedule) {
  extern __shared__ __align__(128) std::byte shared[];
  // There it leaves the registers to the mainloop.
  auto& tile = *reinterpret_cast<QueryTile*>(shared + Forward<T, Shape>::kTileBytes);
  // Decoding is bound by latency, and its length is seldom the previous kernel's result. So it finds its
  // tile, and asks L2 for the first keys, before it waits. Then it checks the guess.
  const bool guesses = Forward<T, Shape>::kDividesKeys && !params.is_packed();
  if (guesses) {
    if (threadIdx.x == 0) tile = schedule.find(params, blockIdx.x);
    __syncthreads();
    Forward<T, Shape>::prefetch_keys(params, tile);
    __syncthreads();
  }
  pdl_sync();
  if (threadIdx.x == 0 && (!guesses || params.length_of(tile.problem.batch) != tile.problem.keys)) {
    tile = schedule.find(params, blockIdx.x);
  }
  __syncthreads();
  if (tile.rows.size() > 0) Forward<T, Shape>(params, tile, ptx::shared_address(shared)).run(schedule);
  check_lengths(params);
}

}  // namespace attention_sm80

template <class T>
void launch_portable_attention(Gpu device, const AttentionParams& params, const ForwardPlan& plan) {
  using namespace attention_sm80;
  visit_shape<kForwardShapes.size()>(*plan.shape, [&]<int Shape>() {
    const Grid grid{.blocks = plan.schedule.blocks(),
                    .threads = Forward<T, Shape>::kThreads,
                    .shared_bytes = static_cast<size_t>(kForwardShapes[Shape].shared_bytes()),
                    .pdl = true};
    launch_grid(device, grid, attention_forward<T, Shape>, params, plan.schedule);
  });
}

}  // namespace backreel::detail::gpu
