// A small warp-specialized GEMM made from the Hopper kit: out [m, n] = a [m, k] times the transpose of b [n,
// k], from bf16 to f32. docs/internals/hopper-kit.md walks through it. It uses the library's private headers.
#include <backreel/backreel.h>

#include <iostream>

#include "core/runtime/backends.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pipeline.cuh"
#include "cuda/primitives/sm90/tma.cuh"
#include "cuda/primitives/sm90/wgmma.cuh"

namespace br = backreel;

namespace {

using namespace br::detail;
using namespace br::detail::gpu;

// A block computes a 128 x 192 tile. Each of two consumer warpgroups has 64 of its rows, and one more warp
// produces.
constexpr int kConsumers = 2;
constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
constexpr int kThreads = (kConsumerWarps + 1) * kWarpThreads;
constexpr int kStages = 4;
using TileA = TmaTile<br::BFloat16, kConsumers * ptx::kWgmmaM>;
using TileB = TmaTile<br::BFloat16, 192>;
using Accumulator = ptx::Accumulator<TileB::kRows>;

struct alignas(kTileAlignment) SharedStorage {
  struct {
    std::byte a[TileA::kBytes], b[TileB::kBytes];
  } stages[kStages];
  Pipeline<kStages> pipeline;
};

struct GemmParams {
  CUtensorMap a, b;
  float* out;
  int m, n, k;

  void run(Gpu device) const;
};

__device__ void produce(const GemmParams& params, SharedStorage& shared, int row, int column) {
  PipelineState<kStages> state;
  for (int k = 0; k < params.k; k += TileA::kColumns, state.advance()) {
    ptx::Mbarrier& full = shared.pipeline.producer_acquire(state);
    full.arrive_expect_tx(TileA::kBytes + TileB::kBytes);
    ptx::tma_load(shared.stages[state.stage()].a, params.a, tma_coordinates(row, k), full);
    ptx::tma_load(shared.stages[state.stage()].b, params.b, tma_coordinates(column, k), full);
  }
}

__device__ void mainloop(const GemmParams& params, SharedStorage& shared, int warpgroup,
                         Accumulator& accumulator) {
  using A = ptx::SwizzledOperand<TileA, ptx::Major::k>;
  using B = ptx::SwizzledOperand<TileB, ptx::Major::k>;
  PipelineState<kStages> state;
  int k = 0;
  do {  // If the loop could run zero times, ptxas would serialise the wgmmas.
    shared.pipeline.consumer_wait(state);
    const A a{ptx::shared_address(shared.stages[state.stage()].a + (warpgroup * TileA::kBytes / kConsumers))};
    const B b{ptx::shared_address(shared.stages[state.stage()].b)};
    ptx::wgmma_group<TileB::kRows, A::kSlices>(accumulator, a, b, 0, k > 0);
    // Only the newest group is still running, so the stage before it has been read.
    ptx::wgmma_wait<1>();
    if (k > 0 && lane_index() == 0) shared.pipeline.empty_barrier(state.minus(1)).arrive();
    state.advance();
  } while ((k += TileA::kColumns) < params.k);
  ptx::wgmma_wait_for<TileB::kRows>(accumulator);
}

__device__ void epilogue(const GemmParams& params, const Accumulator& accumulator, int warp_row,
                         int tile_column) {
#pragma unroll
  for (int i = 0; i < std::extent_v<Accumulator>; ++i) {
    const int row = warp_row + (8 * (i / 2 % 2)) + (lane_index() / 4);
    const int column = tile_column + (8 * (i / 4)) + (2 * (lane_index() % 4)) + (i % 2);
    if (row < params.m && column < params.n) params.out[(int64_t{row} * params.n) + column] = accumulator[i];
  }
}

__global__ void __launch_bounds__(kThreads, 1) gemm(const __grid_constant__ GemmParams params) {
  extern __shared__ SharedStorage dynamic_shared[];
  SharedStorage& shared = dynamic_shared[0];
  if (threadIdx.x == 0) {
    shared.pipeline.init(1, kConsumerWarps);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  pdl_sync();

  const auto tiles_across = static_cast<int>(divide_up(params.n, TileB::kRows));
  const int row = blockIdx.x / tiles_across * TileA::kRows;
  const int column = blockIdx.x % tiles_across * TileB::kRows;
  const int warp = uniform_warp_index();
  if (warp < kConsumerWarps) {
    Accumulator accumulator = {};
    mainloop(params, shared, warp / kWarpgroupWarps, accumulator);
    epilogue(params, accumulator, row + (16 * warp), column);
  } else if (ptx::elect_one()) {
    produce(params, shared, row, column);
  }
}

void GemmParams::run(Gpu device) const {
  const int64_t blocks = divide_up(m, TileA::kRows) * divide_up(n, TileB::kRows);
  launch_grid(device,
              {.blocks = blocks, .threads = kThreads, .shared_bytes = sizeof(SharedStorage), .pdl = true},
              gemm, *this);
}

// Both are contiguous, and k is a positive multiple of 8, since TMA needs rows that start on 16 bytes.
br::Tensor times_transpose(const br::Tensor& a, const br::Tensor& b) {
  const auto m = static_cast<int>(a.size(0)), n = static_cast<int>(b.size(0)),
             k = static_cast<int>(a.size(1));
  const br::Tensor out = br::empty({m, n}, {.device = a.device()});
  const Submission submission(a.device());  // An op with a CPU kernel too calls `launch`, which does this.
  GemmParams{
      .a = make_tensor_map(TileA::box(), {.data = a.raw_data(), .rows = m, .columns = k, .row_stride = k}),
      .b = make_tensor_map(TileB::box(), {.data = b.raw_data(), .rows = n, .columns = k, .row_stride = k}),
      .out = out.data<float>(),
      .m = m,
      .n = n,
      .k = k}
      .run(Gpu{a.device().index()});
  return out;
}

}  // namespace

int main() {
  const br::Device device = br::Device::best();
  if (device.is_cpu() || traits_of(Gpu{device.index()}).compute_capability != 90) {
    std::cout << "Skipped: this example needs a Hopper GPU.\n";
    return 77;
  }
  // No size is a multiple of its tile, and K goes round the pipeline more than once.
  const br::Tensor a = br::randn({300, 1000}, {.dtype = br::bf16, .device = device});
  const br::Tensor b = br::randn({500, 1000}, {.dtype = br::bf16, .device = device});
  const br::Tensor expected = br::matmul(a.to(br::f64), b.to(br::f64).transpose(0, 1));
  br::assert_close(times_transpose(a, b).to(br::f64), expected, {.rtol = 0, .atol = 1e-3});
  std::cout << "The kit's GEMM agrees with matmul in f64.\n";
}
