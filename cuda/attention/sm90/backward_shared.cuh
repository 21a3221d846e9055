#pragma once

#include "cuda/attention/key_tile.cuh"
#include "cuda/attention/shapes.h"
#include "cuda/attention/sm90/operands.cuh"
#include "cuda/primitives/pipeline.cuh"

// The arguments and the shared memory of attention's Hopper backward.
namespace backreel::detail::gpu::attention_sm90 {

struct BackwardArguments {
  HeadsMap q, k, v, dy;
  AttentionBackwardParams params;
  BackwardWorkspace workspace;
  TileSlots key_tiles;
};

// A warpgroup's half of a step's dQ, in f32. In the workspace its rows are laid out as here.
struct DqSquare {
  static constexpr int kSide = 64, kRowBytes = kSide * sizeof(float);

  float2 rows[kSide][kSide / 2];

  // A lane's pair (i, j) of the accumulator. The swizzle spreads each four rows over all banks.
  __device__ float2& own(int i, int j) {
    const unsigned thread = threadIdx.x % kWarpgroupThreads;
    const unsigned row = (thread / kWarpThreads * kStep) + (thread % kWarpThreads / 4);
    const unsigned first = (row * kSide / 2) + (thread % 16);
    return (&rows[8 * i][j / 4 * 16])[first ^ (j % 4 * 4)];
  }
};

// All that the consumers know of a step. Their loads from shared memory are slow, and take time from the
// wgmmas. So the states that a lane needs are adjacent, and a large max, which is rare, stays in global
// memory.
template <int Queries>
struct StepRows {
  using Pairs = float4[Queries / 4];
  enum Flags : unsigned { kNeedsMask = 1, kHasLargeMax = 2 };

  Pairs offsets, deltas;
  Step step;
  unsigned flags;

  // Of the queries 8 * j + 2 * lane and the next, for a lane below 4.
  static __device__ float2& pair(Pairs& pairs, int j, int lane) {
    return reinterpret_cast<float2*>(pairs + (j / 2 * 4) + lane)[j % 2];
  }
  // This lane's pairs 2 * n and 2 * n + 1.
  static __device__ float4 own(const Pairs& pairs, int n) { return pairs[(4 * n) + (lane_index() % 4)]; }
};

template <class T, int Shape>
struct BackwardShared {
  using Element = T;
  static constexpr int kWidth = kHopperBackwardShapes[Shape].width;
  static constexpr int kQueries = kHopperBackwardShapes[Shape].queries();
  static constexpr int kStages = 2;
  static constexpr int kWarpgroups = HopperBackwardShape::kWarpgroups, kKeys = HopperBackwardShape::kKeys;
  static constexpr int kConsumerWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kConsumerThreads = kWarpgroups * kWarpgroupThreads;
  static constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;
  using Rows = StepRows<kQueries>;

  Boxes<T, kKeys, kWidth> k, v;
  Boxes<T, kQueries, kWidth> q[kStages], dy[kStages];
  Boxes<T, kKeys, kQueries> ds[2];  // Transposed.
  DqSquare dq[kWarpgroups][2];
  Rows rows[kStages];
  KeyTile<T, kKeys, kQueries> tile;
  Pipeline<kStages> pipeline;
  ptx::Mbarrier keys_full;
  ptx::Mbarrier ds_done;  // Each step is a phase, which says that its dS is written, and the last one read.
  // A square is full when it is free, or holds the sum so far. It is empty when the consumers are done with
  // it.
  Pipeline<2> dq_pipeline[kWarpgroups];
  Step dq_step[kWarpgroups][2];

  // The halves of dQ lie side by side, or one below the other.
  static __device__ int first_dq_query(int half) {
    return kQueries > DqSquare::kSide ? half * DqSquare::kSide : 0;
  }
  static __device__ int dq_box(int half) { return kWidth > DqSquare::kSide ? half : 0; }
};

}  // namespace backreel::detail::gpu::attention_sm90
