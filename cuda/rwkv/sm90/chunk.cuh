#pragma once

#include <functional>

#include "cuda/rwkv/sm90/queue.cuh"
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

constexpr float kLog2E = 1.44269504F;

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

// Where a work item lies in the tensors of one width. Eight adjacent threads move a row.
class Place {
 public:
  __device__ Place(const Rwkv7Params& params, const Work& work, int64_t width)
      : first_(work.first_row * static_cast<unsigned>(width)),
        pitch_(unhoisted(static_cast<unsigned>(params.heads * width))),
        thread_(unhoisted(threadIdx.x)),
        tokens_(work.chunk.tokens),
        width_(static_cast<int>(width)) {}

  __device__ __forceinline__ void start_load(Rows& rows, const void* tensor) const {
    for_each_vector(static_cast<const uint16_t*>(tensor),
                    [&](int offset, const void* vector, bool is_inside) {
                      ptx::cp_async_or_zeros(rows.address() + offset, vector, !is_inside);
                    });
  }

  __device__ __forceinline__ void store(void* tensor, const Rows& rows) const {
    for_each_vector(static_cast<uint16_t*>(tensor), [&](int offset, void* vector, bool is_inside) {
      const uint4 bits = *reinterpret_cast<const uint4*>(rows.bytes + offset);
      if (is_inside) __stcs(static_cast<uint4*>(vector), bits);
    });
  }

  // An f32 tensor goes straight between global memory and registers.
  __device__ __forceinline__ void prefetch(const float* tensor) const {
    for_each_vector(tensor, [&](int /*offset*/, const void* vector, bool is_inside) {
      if (is_inside) ptx::prefetch_l2(vector);
    });
  }
  template <class Float, class Body>
  __device__ __forceinline__ void for_each_element(Float* tensor, const Body& body) const {
    Float* first = tensor + first_ + ((first_column() * pitch_) + first_row());
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (column_step(i) < tokens_ - first_column() && row_step(i) < width_ - first_row()) {
        body(i, first + (column_step(i) * pitch_) + row_step(i));
      }
    }
  }

 private:
  template <class Element, class Body>
  __device__ __forceinline__ void for_each_vector(Element* tensor, const Body& body) const {
    constexpr int kRowsAtOnce = kWarpgroupThreads / 8;
    const int row = static_cast<int>(thread_ / 8);
    const int vector = static_cast<int>(thread_ % 8);
#pragma unroll
    for (int rows = 0; rows < kTokens; rows += kRowsAtOnce) {
      body(swizzled_offset(row, vector) + (rows * kSwizzleBytes),
           tensor + first_ + (((row + rows) * pitch_) + (8 * vector)),
           row + rows < tokens_ && 8 * vector < width_);
    }
  }

  uint64_t first_;
  unsigned pitch_, thread_;
  int tokens_, width_;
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

struct InputRows : OperandRows {
  Rows w, v;

  __device__ __forceinline__ void start_load(const Rwkv7Params& params, const Work& work) {
    const Place place(params, work, params.width);
    if (params.w_dtype == f32) {
      place.prefetch(static_cast<const float*>(params.in.w));
    } else {
      place.start_load(w, params.in.w);
    }
    place.start_load(a, params.in.a);
    place.start_load(r, params.in.r);
    place.start_load(b, params.in.b);
    place.start_load(k, params.in.k);
    Place(params, work, params.value_width).start_load(v, params.in.v);
  }
};

// Waits for every thread's loads.
__device__ inline void finish_loads() {
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  __syncthreads();
}

// A thread's part of what scales the queries and keys.
struct Factors {
  float scale;
  float decay[kPerThread];
  float log2_total[2];  // Of the whole chunk's decay. A sum keeps more of a faint decay than a product would.

  template <class T>
  __device__ __forceinline__ void read(const Rwkv7Params& params, const Work& work, const InputRows& rows) {
    scale = static_cast<float>(params.scale);
    float w[kPerThread] = {};
    if (params.w_dtype == f32) {
      Place(params, work, params.width)
          .for_each_element(static_cast<const float*>(params.in.w),
                            [&](int i, const float* element) { w[i] = __ldcs(element); });
    } else {
      const Packed<T, kTokens> packed = rows.w.read<T>();
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) w[i] = packed[i];
    }
    float sums[2] = {-0.F, -0.F};
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      decay[i] = ptx::ex2(w[i] * kLog2E);
      sums[channel_of(i)] += w[i];
    }
#pragma unroll
    for (int c = 0; c < 2; ++c) log2_total[c] = warp_reduce<4>(sums[c], std::plus<>{}) * kLog2E;
  }
};

}  // namespace backreel::detail::gpu::rwkv_sm90
