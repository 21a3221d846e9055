#include <limits>

#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "cuda/attention/launchers.h"
#include "cuda/attention/results.cuh"
#include "cuda/primitives/warp.cuh"

// Plain attention, for every type and width. A block takes 64 rows or keys and 64 features of one result, and
// a thread 4x4 of them. Each block works out for itself the scores that it needs.
namespace backreel::detail::gpu {
namespace {

constexpr int kTile = kPlainAttentionTile;
constexpr int kOwn = 4;
constexpr int kSide = kTile / kOwn;
static_assert(kSide * kSide == kBlockThreads);

__device__ int own_row(int i) { return (threadIdx.x / kSide) + (i * kSide); }
__device__ int own_column(int j) { return (threadIdx.x % kSide) + (j * kSide); }

template <class W>
using Square = W[kOwn][kOwn];

// A block's shared memory. Its rows and keys are lists of pointers, where null stands for zeros.
template <class T>
struct Tiles {
  using W = Wide<T>;
  using Rows = const T* [kTile];
  static constexpr int kStep = 64 / sizeof(W);

  Rows q, dy, k, v;
  int64_t token[kTile], head[kTile];
  W left[kStep][kTile + 1], right[kStep][kTile + 1];
  W weights[kTile][kTile + 1];  // By the axis that is summed over.

  __device__ void set_rows(const AttentionParams& params, const Heads& grads, const AttentionProblem& problem,
                           int64_t group, Range rows) {
    __syncthreads();
    if (const int i = threadIdx.x; i < kTile) {
      token[i] = (rows.begin + i) / params.heads_per_group();
      head[i] = (group * params.heads_per_group()) + ((rows.begin + i) % params.heads_per_group());
      q[i] = i < rows.size() ? problem.at<T>(params.q, token[i], head[i]) : nullptr;
      dy[i] = i < rows.size() ? problem.at<T>(grads, token[i], head[i]) : nullptr;
    }
    __syncthreads();
  }

  __device__ void set_keys(const AttentionParams& params, const AttentionProblem& problem, int64_t group,
                           Range keys) {
    __syncthreads();
    if (const int i = threadIdx.x; i < kTile) {
      k[i] = i < keys.size() ? problem.at<T>(params.k, keys.begin + i, group) : nullptr;
      v[i] = i < keys.size() ? problem.at<T>(params.v, keys.begin + i, group) : nullptr;
    }
    __syncthreads();
  }

  // result = a b^T.
  __device__ void dot_products(Square<W>& result, const Rows& a, const Rows& b, int64_t width) {
    for_own([&](int i, int j) { result[i][j] = 0; });
    for (int64_t done = 0; done < width; done += kStep) {
      __syncthreads();
      for (int i = threadIdx.x; i < kStep * kTile; i += kBlockThreads) {
        left[i % kStep][i / kStep] = element(a[i / kStep], done + (i % kStep), width);
        right[i % kStep][i / kStep] = element(b[i / kStep], done + (i % kStep), width);
      }
      multiply_step(result, left);
    }
  }

  // total += weights^T b, for the features from `first` on.
  __device__ void add_weighted(Square<W>& total, const Rows& b, int64_t first, int64_t width) {
    Square<W> part = {};
    for (int done = 0; done < kTile; done += kStep) {
      __syncthreads();
      for (int i = threadIdx.x; i < kStep * kTile; i += kBlockThreads) {
        right[i / kTile][i % kTile] = element(b[done + (i / kTile)], first + (i % kTile), width);
      }
      multiply_step(part, weights + done);
    }
    for_own([&](int i, int j) { total[i][j] += part[i][j]; });
  }

  static __device__ void for_own(const auto& body) {
#pragma unroll
    for (int i = 0; i < kOwn * kOwn; ++i) body(i / kOwn, i % kOwn);
  }

 private:
  static __device__ W element(const T* row, int64_t feature, int64_t width) {
    return row != nullptr && feature < width ? widen(row[feature]) : 0;
  }

  __device__ void multiply_step(Square<W>& sum, const W (*factors)[kTile + 1]) {
    __syncthreads();
#pragma unroll 4
    for (int step = 0; step < kStep; ++step) {
      for_own([&](int i, int j) {
        sum[i][j] = fma(factors[step][own_row(i)], right[step][own_column(j)], sum[i][j]);
      });
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    attention_plain(const __grid_constant__ AttentionParams params,
                    const __grid_constant__ ForwardSchedule schedule, uint32_t chunks) {
  using W = Wide<T>;
  __shared__ Tiles<T> tiles;
  pdl_sync();
  check_lengths(params);
  const QueryTile tile = schedule.find(params, blockIdx.x / chunks);
  const int64_t first_feature = int64_t{blockIdx.x % chunks} * kTile;
  const auto scale = static_cast<W>(params.scale);
  tiles.set_rows(params, params.out, tile.problem, tile.group, tile.rows);

  Square<W> out = {};
  W row_max[kOwn];
  W sum[kOwn] = {};
  for (W& value : row_max) value = std::numeric_limits<W>::lowest();
  for (int64_t first_key = tile.keys.begin; first_key < tile.keys.end; first_key += kTile) {
    tiles.set_keys(params, tile.problem, tile.group, {first_key, tile.keys.end});
    Square<W> scores;
    tiles.dot_products(scores, tiles.q, tiles.k, params.width);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      W new_max = row_max[i];
#pragma unroll
      for (int j = 0; j < kOwn; ++j) {
        if (!tile.problem.sees(tiles.token[own_row(i)], first_key + own_column(j))) scores[i][j] = -INFINITY;
        new_max = fmax(new_max, scores[i][j]);
      }
      new_max = warp_reduce<kSide>(new_max, [](W a, W b) { return fmax(a, b); });
      const W correction = std::exp(scale * (row_max[i] - new_max));
      W part = 0;
#pragma unroll
      for (int j = 0; j < kOwn; ++j) {
        part += tiles.weights[own_column(j)][own_row(i)] = std::exp(scale * (scores[i][j] - new_max));
        out[i][j] *= correction;
      }
      sum[i] = (sum[i] * correction) + warp_reduce<kSide>(part, [](W a, W b) { return a + b; });
      row_max[i] = new_max;
    }
    tiles.add_weighted(out, tiles.v, first_feature, params.value_width);
  }

  tiles.for_own([&](int i, int j) {
    const int64_t feature = first_feature + own_column(j);
    if (own_row(i) >= tile.rows.size() || feature >= params.value_width) return;
    const int64_t token = tiles.token[own_row(i)];
    const int64_t head = tiles.head[own_row(i)];
    const RowResult<W> result(params, schedule, tile, token, head);
    const W value = sum[i] == 0 ? 0 : out[i][j] / sum[i];
    if (feature == 0) result.store_statistics(row_max[i], sum[i]);
    if (result.partial != nullptr) {
      result.partial[feature] = value;
    } else {
      tile.problem.at<T>(params.out, token, head)[feature] = convert<T>(value);
    }
  });
}

// Each row's dot product of the result and its gradient.
template <class T>
struct Delta {
  AttentionBackwardParams params;
  Wide<T>* deltas;

  __device__ void operator()(int64_t row) const {
    const AttentionParams& forward = params.forward;
    const auto in = [&](const Heads& x) {
      return x.at<T>(row / forward.queries / forward.heads, row % forward.queries,
                     row / forward.queries % forward.heads);
    };
    const T* out = in(forward.out);
    const T* dy = in(params.dy);
    // In the order of `dot_products`, so that dS is exactly 0 where a query sees one key.
    Wide<T> delta = 0;
    for (int64_t i = 0; i < forward.value_width; ++i) delta = fma(widen(dy[i]), widen(out[i]), delta);
    deltas[row] = delta;
  }
};

enum class Gradient { dq, dk, dv };

// For dq a block has a tile of rows and goes through their keys, and for the others the reverse.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    attention_plain_backward(const __grid_constant__ AttentionBackwardParams backward,
                             const __grid_constant__ TileSlots slots, Gradient gradient, uint32_t chunks,
                             const Wide<T>* deltas) {
  using W = Wide<T>;
  __shared__ Tiles<T> tiles;
  pdl_sync();
  const AttentionParams& params = backward.forward;
  const bool by_row = gradient == Gradient::dq;
  const TileSlots::Tile tile = slots.find(params, blockIdx.x / chunks, by_row);
  const AttentionProblem& problem = tile.problem;
  const int64_t heads = params.heads_per_group();
  const int64_t length = by_row ? problem.queries * heads : params.stored_keys(problem);
  const Range own{tile.first_row, std::min(tile.first_row + kTile, length)};
  if (own.size() <= 0) return;
  const Range tokens = problem.queries_of(own);
  const Range others = by_row ? problem.keys_of({own.begin / heads, divide_up(own.end, heads)})
                              : Range{tokens.begin * heads, tokens.end * heads};
  const int64_t first_feature = int64_t{blockIdx.x % chunks} * kTile;
  const int64_t width = gradient == Gradient::dv ? params.value_width : params.width;
  const auto scale = static_cast<W>(params.scale);
  const auto* statistics = static_cast<const SoftmaxStatistics<W>*>(params.statistics);

  Square<W> total = {};
  for (int64_t other = others.begin; other < others.end; other += kTile) {
    const Range rows = by_row ? own : Range{other, others.end};
    const Range keys = by_row ? Range{other, others.end} : Range{own.begin, std::min(own.end, problem.keys)};
    tiles.set_rows(params, backward.dy, problem, tile.group, rows);
    tiles.set_keys(params, problem, tile.group, keys);
    Square<W> scores;
    Square<W> dp = {};
    tiles.dot_products(scores, tiles.q, tiles.k, params.width);
    if (gradient != Gradient::dv) tiles.dot_products(dp, tiles.dy, tiles.v, params.value_width);
    tiles.for_own([&](int i, int j) {
      const int r = own_row(i);
      const int c = own_column(j);
      W weight = 0;
      if (r < rows.size() && problem.sees(tiles.token[r], keys.begin + c)) {
        const int64_t row = params.row_of(problem, tiles.token[r], tiles.head[r]);
        const auto [row_max, sum] = statistics[row];
        weight = sum == 0 ? 0 : std::exp(scale * (scores[i][j] - row_max)) / sum;
        if (gradient != Gradient::dv) weight *= scale * (dp[i][j] - deltas[row]);
      }
      (by_row ? tiles.weights[c][r] : tiles.weights[r][c]) = weight;
    });
    tiles.add_weighted(total, by_row ? tiles.k : (gradient == Gradient::dk ? tiles.q : tiles.dy),
                       first_feature, width);
  }

  const Heads& result = by_row ? backward.dq : (gradient == Gradient::dk ? backward.dk : backward.dv);
  tiles.for_own([&](int i, int j) {
    const int64_t feature = first_feature + own_column(j);
    const int64_t position = own.begin + own_row(i);
    if (position >= own.end || feature >= width) return;
    const int64_t token = by_row ? position / heads : position;
    const int64_t head = by_row ? (tile.group * heads) + (position % heads) : tile.group;
    // A weight of 0 times a NaN must not reach a row or a key that takes no part.
    const Range partners =
        by_row ? problem.keys_of({token, token + 1}) : problem.queries_of({token, token + 1});
    problem.at<T>(result, token, head)[feature] = convert<T>(partners.size() > 0 ? total[i][j] : 0);
  });
}

}  // namespace

void launch_plain_attention(Gpu device, const AttentionParams& params, const ForwardSchedule& schedule) {
  const int64_t chunks = divide_up(params.value_width, kTile);
  visit_float(params.dtype, [&]<class T>() {
    launch_grid(device, {.blocks = schedule.blocks() * chunks, .pdl = true}, attention_plain<T>, params,
                schedule, chunks);
  });
}

void launch_plain_attention_backward(Gpu device, const AttentionBackwardParams& backward,
                                     const TileSlots& key_tiles) {
  const AttentionParams& params = backward.forward;
  const TileSlots row_tiles = TileSlots::of(params, params.queries, params.heads_per_group(), kTile);
  visit_float(params.dtype, [&]<class T>() {
    const Scratch<Wide<T>> deltas(device, params.rows());
    launch_for_each(device, params.rows(), Delta<T>{backward, deltas.data()});
    for (const Gradient gradient : {Gradient::dq, Gradient::dk, Gradient::dv}) {
      const TileSlots& slots = gradient == Gradient::dq ? row_tiles : key_tiles;
      const int64_t chunks = divide_up(gradient == Gradient::dv ? params.value_width : params.width, kTile);
      launch_grid(device, {.blocks = slots.count() * chunks, .pdl = true}, attention_plain_backward<T>,
                  backward, slots, gradient, chunks, deltas.data());
    }
  });
}

}  // namespace backreel::detail::gpu
