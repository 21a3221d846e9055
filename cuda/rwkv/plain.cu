#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/multiprocessors.h"
#include "cuda/primitives/warp.cuh"
#include "cuda/rwkv/launchers.h"
#include "cuda/rwkv/sequence.cuh"

// The recurrence as written, for any dtype and widths. With d = exp(w), P the state before a token, S the one
// after it, and G the gradient of S:
//
//   forward:   u = a^T P     S = diag(d) P + b u + k v     y = scale r^T S
//   backward:  G += scale r dy     dv = k^T G     du = b^T G
//              dr = scale S dy     dw = d * rowsum(G * P)     dk = G v     da = P du     db = G u
//              G = diag(d) G + a du
namespace backreel::detail::gpu {
namespace {

template <class T>
struct Recurrence : HeadSequence {
  using Real = Wide<T>;
  using HeadSequence::HeadSequence;

  static __device__ Real load(const void* data, int64_t i) { return widen(static_cast<const T*>(data)[i]); }
  static __device__ void store(void* data, int64_t i, Real x) { static_cast<T*>(data)[i] = convert<T>(x); }

  __device__ bool has_wide_w() const { return params.w_dtype != params.dtype; }
  __device__ Real decay(int64_t i) const {
    return std::exp(has_wide_w() ? static_cast<const Real*>(params.in.w)[i] : load(params.in.w, i));
  }
  __device__ Real scaled(Real x) const { return static_cast<Real>(params.scale) * x; }

  // A null source stands for zeros.
  __device__ void copy_column(const Real* from, Real* to, int64_t column) const {
    for (int64_t row = 0; row < params.width; ++row) {
      const int64_t at = (row * params.value_width) + column;
      to[at] = from != nullptr ? from[at] : 0;
    }
  }

  // One element of x^T state, for a token's x.
  __device__ Real column_sum(const void* x, int64_t token, const Real* state, int64_t column) const {
    Real sum = 0;
    for (int64_t row = 0; row < params.width; ++row) {
      sum += load(x, key_offset(token) + row) * state[(row * params.value_width) + column];
    }
    return sum;
  }

  // The two states may be one.
  __device__ void step(int64_t token, const Real* before, Real* after, int64_t column) const {
    const Rwkv7Tensors& in = params.in;
    const Real u = column_sum(in.a, token, before, column), v = load(in.v, value_offset(token) + column);
    for (int64_t row = 0; row < params.width; ++row) {
      const int64_t i = key_offset(token) + row, at = (row * params.value_width) + column;
      after[at] = (decay(i) * before[at]) + (load(in.b, i) * u) + (load(in.k, i) * v);
    }
  }
};

// The columns of a state never mix, so a thread takes one through the whole sequence, in final_states.
template <class T>
struct Forward {
  Rwkv7Params params;

  __device__ void operator()(int64_t thread) const {
    using Real = Wide<T>;
    const int64_t column = thread % params.value_width, pair = thread / params.value_width;
    const Recurrence<T> own(params, pair / params.heads, pair % params.heads);
    if (own.head == 0 && column == 0) own.check_boundaries();
    Real* state = own.template state_in<Real>(params.final_states);
    own.copy_column(own.template state_in<const Real>(params.initial_states), state, column);
    for (int64_t token = own.tokens.begin; token < own.tokens.end; ++token) {
      if (Real* saved = own.template chunk_state<Real>(token)) own.copy_column(state, saved, column);
      own.step(token, state, state, column);
      own.store(params.y, own.value_offset(token) + column,
                own.scaled(own.column_sum(params.in.r, token, state, column)));
    }
  }
};

// Takes `g` back over one token: first a thread for each column, and then a warp for each row.
template <class T, class Real = Wide<T>>
__device__ void step_back(const Rwkv7BackwardParams& params, const Recurrence<T>& own, int64_t token,
                          const Real* before, const Real* after, Real* g, Real* u, Real* du) {
  const Rwkv7Tensors &in = params.forward.in, &grads = params.grads;
  const int64_t rows = params.forward.width, columns = params.forward.value_width;
  const int64_t keys = own.key_offset(token), values = own.value_offset(token);
  for (int64_t column = threadIdx.x; column < columns; column += kBlockThreads) {
    const Real dy = own.scaled(own.load(params.dy, values + column));
    for (int64_t row = 0; row < rows; ++row) g[(row * columns) + column] += own.load(in.r, keys + row) * dy;
    u[column] = own.column_sum(in.a, token, before, column);
    du[column] = own.column_sum(in.b, token, g, column);
    own.store(grads.v, values + column, own.column_sum(in.k, token, g, column));
  }
  __syncthreads();

  for (int64_t row = warp_index(); row < rows; row += kBlockThreads / kWarpThreads) {
    const int64_t i = keys + row;
    const Real decay = own.decay(i), a = own.load(in.a, i);
    Real dr = 0, dw = 0, dk = 0, da = 0, db = 0;
    for (int64_t column = lane_index(); column < columns; column += kWarpThreads) {
      const int64_t at = (row * columns) + column;
      dr += after[at] * own.load(params.dy, values + column);
      dw += g[at] * before[at];
      dk += g[at] * own.load(in.v, values + column);
      da += before[at] * du[column];
      db += g[at] * u[column];
      g[at] = (decay * g[at]) + (a * du[column]);
    }
    const auto sum = [](Real x) {
      return warp_reduce<kWarpThreads>(x, [](Real p, Real q) { return p + q; });
    };
    dr = own.scaled(sum(dr)), dw = decay * sum(dw), dk = sum(dk), da = sum(da), db = sum(db);
    if (lane_index() != 0) continue;
    own.store(grads.r, i, dr);
    own.has_wide_w() ? void(static_cast<Real*>(grads.w)[i] = dw) : own.store(grads.w, i, dw);
    own.store(grads.k, i, dk);
    own.store(grads.a, i, da);
    own.store(grads.b, i, db);
  }
  __syncthreads();
}

// A block takes one head of one sequence at a time, with G in d_initial_states. Its workspace holds u, du,
// and every state of one chunk.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    plain_backward(const __grid_constant__ Rwkv7BackwardParams params, Wide<T>* workspace,
                   int64_t per_block) {
  using Real = Wide<T>;
  const Rwkv7Params& forward = params.forward;
  const int64_t columns = forward.value_width;
  Real* u = workspace + (blockIdx.x * per_block);
  Real* du = u + columns;
  const auto state = [&](int64_t steps) { return du + columns + (steps * forward.width * columns); };

  for (int64_t pair = blockIdx.x; pair < forward.sequences.count * forward.heads; pair += gridDim.x) {
    const Recurrence<T> own(forward, pair / forward.heads, pair % forward.heads);
    if (own.head == 0 && threadIdx.x == 0) own.check_boundaries();
    Real* g = own.template state_in<Real>(params.d_initial_states);
    for (int64_t column = threadIdx.x; column < columns; column += kBlockThreads) {
      own.copy_column(own.template state_in<const Real>(params.d_final_states), g, column);
    }
    for (int64_t index = own.chunks() - 1; index >= 0; --index) {
      const Range chunk = own.chunk(index);
      for (int64_t column = threadIdx.x; column < columns; column += kBlockThreads) {
        own.copy_column(own.template state_before<Real>(chunk), state(0), column);
        for (int64_t t = 0; t < chunk.size(); ++t) own.step(chunk.begin + t, state(t), state(t + 1), column);
      }
      for (int64_t t = chunk.size() - 1; t >= 0; --t) {
        step_back(params, own, chunk.begin + t, state(t), state(t + 1), g, u, du);
      }
    }
  }
}

}  // namespace

void launch_plain_rwkv7(Gpu device, const Rwkv7Params& params) {
  visit_float(params.dtype, [&]<class T>() {
    launch_for_each(device, params.sequences.count * params.heads * params.value_width, Forward<T>{params});
  });
}

void launch_plain_rwkv7(Gpu device, const Rwkv7BackwardParams& params) {
  constexpr int64_t kMaxWorkspaceBytes = 512 << 20;  // Unless one block needs more.
  const Rwkv7Params& forward = params.forward;
  const int multiprocessors = planned_multiprocessors(device);
  // With boundaries, even_length is all the tokens.
  const int64_t states = std::min<int64_t>(forward.sequences.even_length, kRwkvChunk) + 1;
  const int64_t per_block = ((states * forward.width) + 2) * forward.value_width;
  visit_float(forward.dtype, [&]<class T>() {
    const int64_t fitting = kMaxWorkspaceBytes / (per_block * static_cast<int64_t>(sizeof(Wide<T>)));
    const int64_t blocks = std::min({forward.sequences.count * forward.heads, std::max<int64_t>(fitting, 1),
                                     int64_t{2} * multiprocessors});
    const Scratch<Wide<T>> workspace(device, blocks * per_block);
    launch_grid(device, {.blocks = blocks}, plain_backward<T>, params, workspace.data(), per_block);
  });
}

}  // namespace backreel::detail::gpu
