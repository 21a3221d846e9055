#pragma once

#include <functional>
#include <numbers>

#include "cuda/rwkv/sm90/agenda.cuh"
#include "cuda/rwkv/sm90/split.cuh"

// How a chunk's rows of one head move between global memory, shared memory and registers.
//
// In registers every such matrix is transposed: a row is a channel, and a column is a token. So a warp has 16
// channels to itself, and a channel's tokens lie in four adjacent lanes.
namespace backreel::detail::gpu::rwkv_sm90 {

constexpr int kTokens = kRwkvChunk;
constexpr int kWidth = Box::kColumns;
constexpr int kPerThread = kTokens * kWidth / kWarpgroupThreads;
static_assert(2 * kTokens == ptx::kWgmmaM, "a tile holds two matrices of a chunk");

// Which of a thread's two channels an element belongs to.
__device__ constexpr int channel_of(int i) { return i / 2 % 2; }

// A chunk's rows of one tensor, swizzled. Past the last token and the last channel they hold zeros.
struct alignas(kTileAlignment) Rows {
  std::byte bytes[kTokens * kSwizzleBytes];

  __device__ uint32_t address() const { return ptx::shared_address(bytes); }

  template <class T>
  __device__ __forceinline__ Packed<T, kTokens> read() const {
    return Packed<T, kTokens>::load_transposed(address());
  }
  template <class T, class Element>
  __device__ __forceinline__ void write(const Element& element) {
    Packed<T, kTokens>::rounded(element).store_transposed(address());
  }
};

// An f32 w, or its gradient, goes straight between global memory and registers.
template <class Body>
__device__ __forceinline__ void for_each_f32(const Rwkv7Params& params, const Work& work, void* tensor,
                                             const Body& body) {
  const unsigned pitch = unhoisted(static_cast<unsigned>(params.heads * params.width));
  const int tokens = work.chunk.tokens - first_column();
  const int rows = static_cast<int>(params.width) - first_row();
  float* first = static_cast<float*>(tensor) + (size_t{pitch} * (work.chunk.first_token + first_column())) +
                 ((work.head * static_cast<unsigned>(params.width)) + first_row());
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (column_step(i) < tokens && row_step(i) < rows) {
      body(i, first + (column_step(i) * pitch) + row_step(i));
    }
  }
}

inline CUtensorMap map_of(const Rwkv7Params& params, const void* tensor, int64_t width) {
  return make_ragged_heads_map(TmaTile<BFloat16, kTokens>::box(), tensor, params.heads, width);
}

// Of the inputs or their gradients. An f32 w does not use its map.
struct TensorMaps {
  CUtensorMap a, r, b, k, w, v;

  static TensorMaps of(const Rwkv7Params& params, const Rwkv7Tensors& x) {
    const auto map = [&](const void* tensor) { return map_of(params, tensor, params.width); };
    return {map(x.a), map(x.r), map(x.b), map(x.k), map(x.w), map_of(params, x.v, params.value_width)};
  }
};

template <class T>
struct Operands {
  Packed<T, kTokens> a, r, b, k;
};

// The queries, then the keys. Each pair is also a box.
struct OperandRows {
  Rows a, r, b, k;

  template <class T>
  __device__ __forceinline__ Operands<T> read() const {
    return {a.read<T>(), r.read<T>(), b.read<T>(), k.read<T>()};
  }
};

// The inputs, or their gradients.
struct TensorRows : OperandRows {
  Rows w, v;

  // The producer warp calls it. The barrier also expects `more_rows` loads of the caller's.
  __device__ __forceinline__ void start_load(const Rwkv7Params& params, const TensorMaps& maps,
                                             const Work& work, ptx::Mbarrier& barrier, int more_rows) {
    if (ptx::elect_one()) {
      barrier.arrive_expect_tx(sizeof(Rows) * (more_rows + (params.w_dtype == f32 ? 5 : 6)));
      const auto at = work.coordinates();
      for_each(params, maps,
               [&](Rows& rows, const CUtensorMap& map) { ptx::tma_load(&rows, map, at, barrier); });
    }
    if (params.w_dtype == f32 && lane_index() < work.chunk.tokens) {
      const int64_t row = ((work.chunk.first_token + lane_index()) * params.heads) + work.head;
      const float* first = static_cast<const float*>(params.in.w) + (row * params.width);
      ptx::prefetch_l2(first);
      ptx::prefetch_l2(first + params.width - 1);
    }
  }

  // The producer calls it.
  __device__ __forceinline__ void start_store(const Rwkv7Params& params, const TensorMaps& maps,
                                              const Work& work) {
    const auto at = work.coordinates();
    for_each(params, maps, [&](Rows& rows, const CUtensorMap& map) { ptx::tma_store(map, at, &rows); });
    ptx::tma_store_commit();
  }

 private:
  template <class Body>
  __device__ __forceinline__ void for_each(const Rwkv7Params& params, const TensorMaps& maps,
                                           const Body& body) {
    if (params.w_dtype != f32) body(w, maps.w);
    body(a, maps.a);
    body(r, maps.r);
    body(b, maps.b);
    body(k, maps.k);
    body(v, maps.v);
  }
};

// A chunk's decay is weak if it averages more than this from each token to the next, in every channel. Its
// inverse then stays below 2^47, and a typical dw is about as large as the terms that it is the difference
// of. RWKV-7's own is above -0.88.
constexpr float kWeakLog2Decay = -1.5F;

// A thread's part of what scales the queries and keys.
struct Factors {
  float scale;
  float decay[kPerThread];
  float log2_total[2];  // Of the whole chunk's decay. A sum keeps more of a faint decay than a product would.
  int tokens;
  bool is_weak;

  template <class T>
  __device__ __forceinline__ void read(const Rwkv7Params& params, const Work& work, const TensorRows& rows) {
    scale = static_cast<float>(params.scale);
    float w[kPerThread] = {};
    if (params.w_dtype == f32) {
      for_each_f32(params, work, params.in.w, [&](int i, const float* element) { w[i] = __ldcs(element); });
    } else {
      const Packed<T, kTokens> packed = rows.w.read<T>();
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) w[i] = packed[i];
    }
    float sums[2] = {-0.F, -0.F};
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      decay[i] = ptx::ex2(w[i] * std::numbers::log2e_v<float>);
      sums[channel_of(i)] += w[i];
    }
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      log2_total[c] = warp_reduce<4>(sums[c], std::plus<>{}) * std::numbers::log2e_v<float>;
    }
    tokens = work.chunk.tokens;
    const float bound = kWeakLog2Decay * static_cast<float>(tokens - 1);
    is_weak = log2_total[0] > bound && log2_total[1] > bound;
  }
};

}  // namespace backreel::detail::gpu::rwkv_sm90
