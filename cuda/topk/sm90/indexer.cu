#include <algorithm>

#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/multiprocessors.h"
#include "cuda/primitives/pipeline.cuh"
#include "cuda/primitives/sm90/tma.cuh"
#include "cuda/primitives/sm90/wgmma.cuh"
#include "cuda/topk/indexer_launchers.h"

// The indexer's scores on sm_90a: a persistent, warp-specialized kernel. A work item is a few queries and a
// part of their windows. Each of two consumer warpgroups keeps 256 heads of those queries in shared memory,
// as the columns of its GEMMs. The rows are 64 keys at a time, so a thread sums its own columns over the
// heads. One warpgroup does that during the other's wgmmas.
namespace backreel::detail::gpu {
namespace {

constexpr int kWarpgroups = 2, kConsumerWarps = kWarpgroups * kWarpgroupWarps;
constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;
constexpr int kKeys = ptx::kWgmmaM, kColumns = ptx::kMaxWgmmaN, kStages = 4;
constexpr int kBoxes = 2;  // Along the width. TMA pads a narrower one with zeros.

// Fewer steps would not repay the load of the queries.
constexpr int kMinPartSteps = 16;

struct IndexerArguments {
  CUtensorMap q, k;
  IndexerParams params;
  int64_t tiles_per_batch, parts, items;
  unsigned long long* item_counter;
};

// An item as one warpgroup sees it.
struct Work {
  int64_t first_row;
  int queries;
  int first_key, steps;  // No steps means that there are no more items.
};

template <class T>
struct IndexerShared {
  using QueryBox = TmaTile<T, kColumns>;
  using KeyBox = TmaTile<T, kKeys>;

  alignas(kTileAlignment) std::byte q[kWarpgroups][kBoxes][QueryBox::kBytes];
  std::byte k[kStages][kBoxes][KeyBox::kBytes];
  Work work[kWarpgroups];
  Pipeline<1> q_pipeline[kWarpgroups];  // For `work` too.
  Pipeline<kStages> k_pipeline;
};

// From the first key that any of these rows sees to the last. A lane reads each row's window.
__device__ Range keys_of(const IndexerParams& params, int64_t first_row, int rows) {
  const Range own = lane_index() < rows ? params.window(first_row + lane_index()) : Range{0, 0};
  const auto begin = static_cast<int>(own.size() > 0 ? own.begin : params.keys);
  return {__reduce_min_sync(kFullMask, begin) / 8 * 8,  // Stores then fill whole sectors.
          __reduce_max_sync(kFullMask, static_cast<int>(own.size() > 0 ? own.end : 0))};
}

template <class T, int Heads>
class IndexerProducer {
 public:
  __device__ IndexerProducer(const IndexerArguments& arguments, IndexerShared<T>& shared)
      : arguments_(arguments), shared_(shared) {}

  // Who computes an item has no effect on its bits.
  __device__ void run() {
    int64_t item = blockIdx.x;
    while (item < arguments_.items) {
      load_item(arguments_.items - 1 - item);  // Causal windows then shrink towards the end.
      item = warp_shuffle(lane_index() == 0 ? gridDim.x + atomicAdd(arguments_.item_counter, 1) : 0, 0);
    }
    if (lane_index() != 0) return;
    // One number is taken after each item. The block that took the last resets the counter.
    if (item == gridDim.x + arguments_.items - 1) *arguments_.item_counter = 0;
    load_queries({}, 0, 0);
  }

 private:
  static constexpr int kOwnQueries = kColumns / Heads, kQueries = kWarpgroups * kOwnQueries;

  __device__ void load_item(int64_t item) {
    const IndexerParams& params = arguments_.params;
    const int64_t tile = item / arguments_.parts, part = item % arguments_.parts;
    const auto batch = static_cast<int>(tile / arguments_.tiles_per_batch);
    const auto query = static_cast<int>(tile % arguments_.tiles_per_batch * kQueries);
    const int64_t first_row = (batch * params.queries) + query;
    const auto queries = static_cast<int>(std::min<int64_t>(params.queries - query, kQueries));
    const Range keys = keys_of(params, first_row, queries);
    const int64_t steps = divide_up(keys.size(), kKeys);
    const int64_t share = std::max<int64_t>(divide_up(steps, arguments_.parts), kMinPartSteps);
    if (part * share >= steps) return;
    const Work work{first_row, queries, static_cast<int>(keys.begin + (part * share * kKeys)),
                    static_cast<int>(std::min(share, steps - (part * share)))};
    if (lane_index() == 0) {
      for (int step = 0; step < work.steps; ++step, k_state_.advance()) {
        ptx::Mbarrier& full = shared_.k_pipeline.producer_acquire(k_state_);
        load_boxes(shared_.k[k_state_.stage()], arguments_.k, {0, work.first_key + (step * kKeys), batch, 0},
                   full);
        // The queries must wait for the last item to end, and the first keys need not.
        if (step == std::min(work.steps - 1, 1)) load_queries(work, batch, query);
      }
    }
    __syncwarp();
  }

  __device__ void load_queries(Work work, int batch, int query) {
    for (int i = 0; i < kWarpgroups; ++i) {
      ptx::Mbarrier& full = shared_.q_pipeline[i].producer_acquire(q_state_);
      shared_.work[i] = work;
      work.queries > 0 ? load_boxes(shared_.q[i], arguments_.q, {0, 0, query, batch}, full) : full.arrive();
      work.first_row += kOwnQueries;
      work.queries -= kOwnQueries;
      query += kOwnQueries;
    }
    q_state_.advance();
  }

  template <int Bytes>
  static __device__ void load_boxes(std::byte (&boxes)[kBoxes][Bytes], const CUtensorMap& map,
                                    TmaCoordinates at, ptx::Mbarrier& full) {
    full.arrive_expect_tx(sizeof(boxes));
    for (int i = 0; i < kBoxes; ++i, at[0] += IndexerShared<T>::KeyBox::kColumns) {
      ptx::tma_load(boxes[i], map, at, full);
    }
  }

  const IndexerArguments& arguments_;
  IndexerShared<T>& shared_;
  PipelineState<1> q_state_;
  PipelineState<kStages> k_state_;
};

// Unlike fmaxf, it keeps a NaN.
__device__ float relu(float x) {
  float result;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(result) : "f"(x));
  return result;
}

// Lane i of each quad gets the quad's sum of values[i]. Every sum has the same order, whichever lane gets it.
__device__ float transposed_sum(const float (&values)[4]) {
  const auto exchange = [](float low, float high, int distance) {
    const bool is_high = (lane_index() & distance) != 0;
    return (is_high ? high : low) + __shfl_xor_sync(kFullMask, is_high ? low : high, distance);
  };
  return exchange(exchange(values[0], values[1], 1), exchange(values[2], values[3], 1), 2);
}

template <class T, int Heads>
__device__ __forceinline__ void consume(const IndexerParams& params, IndexerShared<T>& shared,
                                        int warpgroup) {
  using Shared = IndexerShared<T>;
  constexpr int kOwnPairs = kColumns / 8, kPairsPerQuery = Heads / 8;
  const ptx::LongOperand<typename Shared::QueryBox> q{{ptx::shared_address(shared.q[warpgroup])}};
  const auto release_keys = [&](PipelineState<kStages> state) {
    if (ptx::elect_one()) shared.k_pipeline.empty_barrier(state).arrive();
  };
  PipelineState<kStages> state;
  for (PipelineState<1> q_state;; q_state.advance()) {
    shared.q_pipeline[warpgroup].consumer_wait(q_state);
    const Work work = shared.work[warpgroup];
    if (work.steps == 0) return;
    if (work.queries <= 0) {
      shared.q_pipeline[warpgroup].empty_barrier(q_state).arrive();
      for (int step = 0; step < work.steps; ++step, state.advance()) {
        shared.k_pipeline.consumer_wait(state);
        release_keys(state);
      }
      continue;
    }

    const int own_query = lane_index() % 4;
    const float* const own_weights =
        static_cast<const float*>(params.weights) + (work.first_row * Heads) + (2 * own_query);
    float2 weights[kOwnPairs];
#pragma unroll
    for (int j = 0; j < kOwnPairs; ++j) {
      weights[j] =
          j / kPairsPerQuery < work.queries ? float2{own_weights[8 * j], own_weights[(8 * j) + 1]} : float2{};
    }
    const int first_key = work.first_key + (warp_in_warpgroup() * 16) + (lane_index() / 4);
    float* to = static_cast<float*>(params.scores) + ((work.first_row + own_query) * params.scores_stride) +
                first_key;
    int keys_left = static_cast<int>(params.keys) - first_key;

    for (int steps_left = work.steps; steps_left > 0;
         --steps_left, state.advance(), to += kKeys, keys_left -= kKeys) {
      ptx::Accumulator<kColumns> products;
      shared.k_pipeline.consumer_wait(state);
      const ptx::LongOperand<typename Shared::KeyBox> k{{ptx::shared_address(shared.k[state.stage()])}};
      ptx::wgmma_group<kColumns, kBoxes * k.kSlices>(products, k, q, 0, false);
      ptx::wgmma_wait_for<kColumns>(products);
      release_keys(state);
      if (steps_left == 1) shared.q_pipeline[warpgroup].empty_barrier(q_state).arrive();

#pragma unroll
      for (int first = 0; first < kColumns / Heads; first += 4) {
        float sums[2][4] = {};
#pragma unroll
        for (int j = 0; j < 4 * kPairsPerQuery; ++j) {
          const int pair = (first * kPairsPerQuery) + j;
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            float& sum = sums[i][j / kPairsPerQuery];
            sum = fmaf(relu(products[(4 * pair) + (2 * i)]), weights[pair].x, sum);
            sum = fmaf(relu(products[(4 * pair) + (2 * i) + 1]), weights[pair].y, sum);
          }
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float score = transposed_sum(sums[i]);
          if (first + own_query < work.queries && 8 * i < keys_left) {
            to[(first * params.scores_stride) + (8 * i)] = score;
          }
        }
      }
    }
  }
}

template <class T, int Heads>
__global__ void __launch_bounds__(kThreads, 1)
    indexer_scores(const __grid_constant__ IndexerArguments arguments) {
  extern __shared__ __align__(kTileAlignment) std::byte bytes[];
  auto& shared = *reinterpret_cast<IndexerShared<T>*>(bytes);
  const int warp = uniform_warp_index();
  if (threadIdx.x == 0) {
    ptx::prefetch_tensor_map(arguments.q);
    ptx::prefetch_tensor_map(arguments.k);
    for (auto& pipeline : shared.q_pipeline) pipeline.init(1, kWarpgroupThreads);
    shared.k_pipeline.init(1, kConsumerWarps);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  pdl_sync();

  constexpr int kProducerRegisters = 40;
  if (warp < kConsumerWarps) {
    ptx::setmaxnreg_inc<consumer_registers(kWarpgroups, kProducerRegisters)>();
    consume<T, Heads>(arguments.params, shared, warp / kWarpgroupWarps);
  } else {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (warp == kConsumerWarps) IndexerProducer<T, Heads>(arguments, shared).run();
  }
}

template <class T, int Heads>
void launch_indexer(Gpu device, const IndexerParams& params) {
  using Shared = IndexerShared<T>;
  // With this many items for each SM, few stand idle at the end.
  constexpr int64_t kItemsPerBlock = 16;
  const int64_t blocks = planned_multiprocessors(device);
  const int64_t tiles_per_batch = divide_up(params.queries, kWarpgroups * kColumns / Heads);
  const int64_t tiles = params.batch * tiles_per_batch;
  const int64_t parts =
      std::min(divide_up(kItemsPerBlock * blocks, tiles), divide_up(params.keys, kMinPartSteps * kKeys));
  const auto& q = params.q;
  const IndexerArguments arguments{
      .q = make_tensor_map(Shared::QueryBox::box(), q.data, params.width,
                           {{Heads, q.head_stride, Heads},
                            {params.queries, q.token_stride, kColumns / Heads},
                            {params.batch, q.batch_stride}}),
      .k = make_tensor_map(Shared::KeyBox::box(),
                           {params.k.data, params.keys, params.width, params.k.token_stride, params.batch,
                            params.k.batch_stride}),
      .params = params,
      .tiles_per_batch = tiles_per_batch,
      .parts = parts,
      .items = tiles * parts,
      .item_counter = counters_of(device).tiles};
  const Grid grid{.blocks = std::min(arguments.items, blocks),
                  .threads = kThreads,
                  .shared_bytes = sizeof(Shared),
                  .pdl = true};
  launch_grid(device, grid, indexer_scores<T, Heads>, arguments);
}

}  // namespace

void launch_hopper_indexer(Gpu device, const IndexerParams& params) {
  visit_among<BFloat16, Half>(params.dtype, [&]<class T>() {
    params.heads == 32 ? launch_indexer<T, 32>(device, params) : launch_indexer<T, 64>(device, params);
  });
}

}  // namespace backreel::detail::gpu
