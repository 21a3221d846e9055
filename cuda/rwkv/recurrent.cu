#include <array>

#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/multiprocessors.h"
#include "cuda/rwkv/launchers.h"
#include "cuda/rwkv/sequence.cuh"
#include "cuda/rwkv/state_tile.cuh"

// The formulas of plain.cu, with the state in registers. The inputs reach shared memory in f32, a stage of
// tokens at a time, so the kernels depend on the width alone and not on the dtype.
namespace backreel::detail::gpu {
namespace {

constexpr int kStageTokens = 8;
constexpr int kChunkStages = kRwkvChunk / kStageTokens;

// Four adjacent elements of an input or a result.
constexpr int kQuad = 4;
using Quad = Pack<float, kQuad>;

// Loading and widening are apart, so that the loads of all the inputs are in flight together.
__device__ uint4 load_quad(const void* data, DType dtype, int64_t at) {
  if (dtype == f32) return *reinterpret_cast<const uint4*>(static_cast<const float*>(data) + at);
  const uint2 pairs = *reinterpret_cast<const uint2*>(static_cast<const uint16_t*>(data) + at);
  return {pairs.x, pairs.y, 0, 0};
}

__device__ Quad widen_quad(uint4 bits, DType dtype) {
  if (dtype == f32) return bits_as<Quad>(bits);
  const uint2 pairs{bits.x, bits.y};
  return dtype == f16 ? widened(bits_as<Pack<Half, kQuad>>(pairs))
                      : widened(bits_as<Pack<BFloat16, kQuad>>(pairs));
}

__device__ void store_quad(void* data, DType dtype, int64_t at, const Quad& x) {
  if (dtype == f32) return store_rounded(static_cast<float*>(data) + at, x);
  dtype == f16 ? store_rounded(static_cast<Half*>(data) + at, x)
               : store_rounded(static_cast<BFloat16*>(data) + at, x);
}

template <class Function>
__device__ Quad map(const Quad& x, const Function& function) {
  return {function(x[0]), function(x[1]), function(x[2]), function(x[3])};
}

template <class Part>
__device__ Part& part_at(float* vector, int first) {
  return *reinterpret_cast<Part*>(vector + first);
}

// In shared memory, padded with zeros. dy has been scaled.
template <int Width>
struct alignas(32) Token {
  float r[Width], decay[Width], k[Width], a[Width], b[Width], v[Width], dy[Width];
};

// The whole block loads the tokens from `first` on, a thread for each quad, and returns their number. It also
// asks L2 for those of the next stage. `dy` may be null.
template <int Width>
__device__ int load_stage(const HeadSequence& own, const void* dy, int64_t first, Token<Width>* stage) {
  const Rwkv7Params& params = own.params;
  const Rwkv7Tensors& in = params.in;
  const DType dtype = params.dtype;
  const int count = static_cast<int>(std::min(own.tokens.end - first, int64_t{kStageTokens}));
  const int t = threadIdx.x / (Width / kQuad), i = threadIdx.x % (Width / kQuad) * kQuad;
  const int64_t keys = own.key_offset(first + t) + i, values = own.value_offset(first + t) + i;
  const bool has_keys = t < count && i < params.width, has_values = t < count && i < params.value_width;

  const auto load = [&](bool exists, const void* data, DType type, int64_t at) {
    return exists ? load_quad(data, type, at) : uint4{};
  };
  const uint4 r = load(has_keys, in.r, dtype, keys), w = load(has_keys, in.w, params.w_dtype, keys);
  const uint4 k = load(has_keys, in.k, dtype, keys), a = load(has_keys, in.a, dtype, keys);
  const uint4 b = load(has_keys, in.b, dtype, keys), v = load(has_values, in.v, dtype, values);
  const uint4 unscaled_dy = load(has_values && dy != nullptr, dy, dtype, values);

  if (first + t + kStageTokens < own.tokens.end) {
    const auto prefetch = [&](bool exists, const void* data, DType type, int64_t at, int64_t width) {
      const int64_t next = at + (kStageTokens * params.heads * width);
      if (exists) ptx::prefetch_l2(static_cast<const char*>(data) + (next * (type == f32 ? 4 : 2)));
    };
#pragma unroll
    for (const void* data : {in.r, in.k, in.a, in.b}) prefetch(has_keys, data, dtype, keys, params.width);
    prefetch(has_keys, in.w, params.w_dtype, keys, params.width);
    prefetch(has_values, in.v, dtype, values, params.value_width);
  }

  __syncthreads();  // Every warp is done with the last stage.
  if (t < count) {
    Token<Width>& token = stage[t];
    part_at<Quad>(token.r, i) = widen_quad(r, dtype);
    part_at<Quad>(token.decay, i) = map(widen_quad(w, params.w_dtype), [](float x) { return std::exp(x); });
    part_at<Quad>(token.k, i) = widen_quad(k, dtype);
    part_at<Quad>(token.a, i) = widen_quad(a, dtype);
    part_at<Quad>(token.b, i) = widen_quad(b, dtype);
    part_at<Quad>(token.v, i) = widen_quad(v, dtype);
    if (dy != nullptr) {
      const auto scale = static_cast<float>(params.scale);
      part_at<Quad>(token.dy, i) = map(widen_quad(unscaled_dy, dtype), [&](float x) { return scale * x; });
    }
  }
  __syncthreads();
  return count;
}

// A thread's parts of the vectors in shared memory.
template <int Width>
struct Parts {
  using Tile = StateTile<Width>;
  int row, column;

  __device__ explicit Parts(int thread) : row(Tile::first_row(thread)), column(Tile::first_column(thread)) {}
  __device__ typename Tile::Keys keys(float* vector) const {
    return part_at<typename Tile::Keys>(vector, row);
  }
  __device__ Quad values(float* vector) const { return part_at<Quad>(vector, column); }
};

template <int Width>
__device__ void step(StateTile<Width>& state, Token<Width>& token, const Parts<Width>& parts) {
  const Quad u = state.column_sums(parts.keys(token.a));
  state.scale_rows(parts.keys(token.decay));
  state.add_outer(parts.keys(token.k), parts.values(token.v));
  state.add_outer(parts.keys(token.b), u);
}

// Forward, the columns never mix, and a block takes 64 of them. So an SM has several blocks at any width, and
// in decoding some load their states while others store theirs.
template <int Width>
constexpr int kForwardThreads = kStageTokens * Width / kQuad;
template <int Width>
constexpr int kForwardSlices = StateTile<Width>::kThreads / kForwardThreads<Width>;

template <int Width>
__global__ void __launch_bounds__(kForwardThreads<Width>, 640 / kForwardThreads<Width>)
    recurrent_forward(const __grid_constant__ Rwkv7Params params) {
  using Tile = StateTile<Width>;
  __shared__ Token<Width> stage[kStageTokens];
  const unsigned pair = blockIdx.x / kForwardSlices<Width>, heads = static_cast<unsigned>(params.heads);
  const int slice = blockIdx.x % kForwardSlices<Width>, thread = (slice * blockDim.x) + threadIdx.x;
  const Parts<Width> parts(thread);
  pdl_sync();

  // The state is nearly all that a single step reads, so its loads go first.
  const auto* initial = static_cast<const float*>(params.initial_states);
  Tile state =
      Tile::load(params, thread, initial != nullptr ? initial + params.state_offset(0, pair) : nullptr);
  const HeadSequence own(params, pair / heads, pair % heads);
  for (int64_t first = own.tokens.begin; first < own.tokens.end; first += kStageTokens) {
    const int count = load_stage(own, nullptr, first, stage);
    // Any earlier, this would make the tokens' loads wait for the state's.
    if (float* saved = own.chunk_state<float>(first)) state.store(params, thread, saved);
#pragma unroll 1
    for (int t = 0; t < count; ++t) {
      step(state, stage[t], parts);
      const Quad y = map(state.column_sums(parts.keys(stage[t].r)),
                         [&](float x) { return static_cast<float>(params.scale) * x; });
      if (parts.row == 0 && parts.column < params.value_width) {
        store_quad(params.y, params.dtype, own.value_offset(first + t) + parts.column, y);
      }
    }
  }
  state.store(params, thread, own.state_in<float>(params.final_states));
  if (own.head == 0 && thread == 0) own.check_boundaries();
}

// The gradients that are sums along the rows of a state, and so over all the warps.
enum RowGradient { kDr, kDw, kDk, kDa, kDb, kRowGradients };
using RowGradients = std::array<void*, kRowGradients>;

template <int Width>
struct BackwardShared {
  Token<Width> stage[kStageTokens];
  float sums[kRowGradients][StateTile<Width>::kThreads / kWarpThreads][Width];
};

// Adds up the warps' sums in order, a thread for each quad.
template <int Width>
__device__ void store_row_gradients(const HeadSequence& own, const RowGradients& grads, int64_t token,
                                    float* decay, BackwardShared<Width>& shared) {
  const int which = threadIdx.x / (Width / kQuad), i = threadIdx.x % (Width / kQuad) * kQuad;
  if (which >= kRowGradients || i >= own.params.width) return;
  Quad total{};
#pragma unroll 4
  for (float* sums : shared.sums[which]) {
    const Quad x = part_at<Quad>(sums, i);
    total = {total[0] + x[0], total[1] + x[1], total[2] + x[2], total[3] + x[3]};
  }
  if (which == kDw) {
    const Quad d = part_at<Quad>(decay, i);
    total = {total[0] * d[0], total[1] * d[1], total[2] * d[2], total[3] * d[3]};
  }
  const DType dtype = which == kDw ? own.params.w_dtype : own.params.dtype;
  store_quad(grads[which], dtype, own.key_offset(token) + i, total);
}

// A block's workspace: the state before each stage of a chunk, and before each token of a stage. A thread
// reads only what it wrote itself.
template <int Width>
struct SavedStates {
  using Tile = StateTile<Width>;
  struct Slot {
    Quad rows[Tile::kRows][Tile::kThreads];

    __device__ void save(const Tile& tile) {
#pragma unroll
      for (int i = 0; i < Tile::kRows; ++i) rows[i][threadIdx.x] = tile.rows[i];
    }
    __device__ void restore(Tile& tile) const {
#pragma unroll
      for (int i = 0; i < Tile::kRows; ++i) tile.rows[i] = rows[i][threadIdx.x];
    }
  };
  Slot stages[kChunkStages], tokens[kStageTokens];
};

// A fourth block, or a second wide one, would spill.
template <int Width>
constexpr int kBackwardBlocksPerSm = Width == 64 ? 3 : 1;

// Persistent, which bounds the workspace. A block takes one head of one sequence at a time.
template <int Width>
__global__ void __launch_bounds__(StateTile<Width>::kThreads, kBackwardBlocksPerSm<Width>)
    recurrent_backward(const __grid_constant__ Rwkv7BackwardParams params,
                       const __grid_constant__ RowGradients row_gradients, SavedStates<Width>* workspace) {
  using Tile = StateTile<Width>;
  extern __shared__ __align__(32) std::byte memory[];
  auto& shared = *reinterpret_cast<BackwardShared<Width>*>(memory);
  const Rwkv7Params& forward = params.forward;
  SavedStates<Width>& saved = workspace[blockIdx.x];
  const int thread = threadIdx.x;
  const Parts<Width> parts(thread);
  const auto share = [&](RowGradient which, const typename Tile::Keys& sums) {
    if (thread % Tile::kColumnLanes != 0) return;
    part_at<typename Tile::Keys>(shared.sums[which][warp_index()], parts.row) = sums;
  };
  pdl_sync();

  for (int64_t pair = blockIdx.x; pair < forward.sequences.count * forward.heads; pair += gridDim.x) {
    const HeadSequence own(forward, pair / forward.heads, pair % forward.heads);
    if (own.head == 0 && thread == 0) own.check_boundaries();
    Tile g = Tile::load(forward, thread, own.state_in<const float>(params.d_final_states));

    for (int64_t index = own.chunks() - 1; index >= 0; --index) {
      const Range chunk = own.chunk(index);
      const int last = static_cast<int>(chunk.size() - 1) / kStageTokens;
      Tile state = Tile::load(forward, thread, own.state_before<float>(chunk));
      for (int stage = 0; stage < last; ++stage) {
        saved.stages[stage].save(state);
        load_stage(own, nullptr, chunk.begin + (stage * kStageTokens), shared.stage);
#pragma unroll 1
        for (int t = 0; t < kStageTokens; ++t) step(state, shared.stage[t], parts);
      }

      for (int stage = last; stage >= 0; --stage) {
        if (stage < last) saved.stages[stage].restore(state);
        const int64_t first = chunk.begin + (stage * kStageTokens);
        const int count = load_stage(own, params.dy, first, shared.stage);
#pragma unroll 1
        for (int t = 0; t < count; ++t) {
          saved.tokens[t].save(state);
          step(state, shared.stage[t], parts);
        }
#pragma unroll 1
        for (int t = count - 1; t >= 0; --t) {
          Token<Width>& token = shared.stage[t];
          share(kDr, state.row_sums(parts.values(token.dy)));
          saved.tokens[t].restore(state);  // In flight during the sums that need only g.
          g.add_outer(parts.keys(token.r), parts.values(token.dy));
          const Quad dv = g.column_sums(parts.keys(token.k));
          if (parts.row == 0 && parts.column < forward.value_width) {
            store_quad(params.grads.v, forward.dtype, own.value_offset(first + t) + parts.column, dv);
          }
          share(kDk, g.row_sums(parts.values(token.v)));
          const Quad du = g.column_sums(parts.keys(token.b));
          share(kDw, g.row_sums(state));
          share(kDa, state.row_sums(du));
          share(kDb, g.row_sums(state.column_sums(parts.keys(token.a))));
          g.scale_rows(parts.keys(token.decay));
          g.add_outer(parts.keys(token.a), du);
          __syncthreads();
          store_row_gradients(own, row_gradients, first + t, token.decay, shared);
          __syncthreads();
        }
      }
    }
    g.store(forward, thread, own.state_in<float>(params.d_initial_states));
  }
}

template <class Body>
void visit_padded_width(const Rwkv7Params& params, const Body& body) {
  std::max(params.width, params.value_width) <= 64 ? body.template operator()<64>()
                                                   : body.template operator()<128>();
}

}  // namespace

void launch_recurrent_rwkv7(Gpu device, const Rwkv7Params& params) {
  visit_padded_width(params, [&]<int Width>() {
    const int64_t blocks = params.sequences.count * params.heads * kForwardSlices<Width>;
    launch_grid(device, {.blocks = blocks, .threads = kForwardThreads<Width>, .pdl = true},
                recurrent_forward<Width>, params);
  });
}

void launch_recurrent_rwkv7(Gpu device, const Rwkv7BackwardParams& params) {
  const Rwkv7Params& forward = params.forward;
  const Rwkv7Tensors& grads = params.grads;
  const int multiprocessors = planned_multiprocessors(device);
  visit_padded_width(forward, [&]<int Width>() {
    const int64_t blocks = std::min<int64_t>(forward.sequences.count * forward.heads,
                                             multiprocessors * kBackwardBlocksPerSm<Width>);
    const Scratch<SavedStates<Width>> workspace(device, blocks);
    launch_grid(device,
                {.blocks = blocks,
                 .threads = StateTile<Width>::kThreads,
                 .shared_bytes = sizeof(BackwardShared<Width>),
                 .pdl = true},
                recurrent_backward<Width>, params, RowGradients{grads.r, grads.w, grads.k, grads.a, grads.b},
                workspace.data());
  });
}

}  // namespace backreel::detail::gpu
