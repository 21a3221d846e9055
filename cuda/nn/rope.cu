#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "ops/nn/rope_params.h"

// A block takes a tile of tokens. It puts their rotations in shared memory, for a chunk of the pairs at a
// time, and then its threads share out the heads, two vectors each.
namespace backreel::detail {
namespace {

using namespace gpu;

constexpr int kMaxRotations = 1024;

// Divides by a count that may be 0, if nothing is then divided.
Divisor divisor_for(int64_t count) { return Divisor(std::max<int64_t>(count, 1)); }

struct Tiling {
  int tokens;         // In a tile.
  int chunk;          // Pairs: all, or one for each thread.
  int64_t unrotated;  // The vectors of a head that pass through.
  Divisor by_chunk_vectors, by_unrotated, by_heads, by_length;
};

// One head of one token in the tile.
template <class T>
struct Head {
  int token;
  const T* in;
  T* out;

  __device__ Head(const RopeParams& params, const Tiling& tiling, int64_t first_token, int64_t index) {
    token = static_cast<int>(tiling.by_heads.quotient(index));
    const int64_t head = index - (token * params.heads);
    const int64_t row = tiling.by_length.quotient(first_token + token);
    const int64_t step = first_token + token - (row * params.length);
    in = params.x.at<T>(row, step, head);
    out = params.out.at<T>(row, step, head);
  }
};

// Rotates Count pairs, which lie in two vectors.
template <bool Interleaved, class Real, int Count>
__device__ void rotate_vectors(Pack<Real, Count> (&vectors)[2], const Pack<Real, Count> cosines,
                               const Pack<Real, Count> sines) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const int first = Interleaved ? 2 * i : i;
    const int second = first + (Interleaved ? 1 : Count);
    const Real a = vectors[first / Count][first % Count];
    const Real b = vectors[second / Count][second % Count];
    vectors[first / Count][first % Count] = (a * cosines[i]) - (b * sines[i]);
    vectors[second / Count][second % Count] = (b * cosines[i]) + (a * sines[i]);
  }
}

template <class T, int Count>
__global__ void __launch_bounds__(kBlockThreads)
    rope_kernel(const __grid_constant__ RopeParams params, const __grid_constant__ Tiling tiling) {
  using Real = Wide<T>;
  __shared__ Pack<Real, Count> cosines[kMaxRotations / Count];  // [token, pair]
  __shared__ Pack<Real, Count> sines[kMaxRotations / Count];
  pdl_sync();

  // In reverse, for the reason given at reversed_thread_index.
  const int64_t first_token = int64_t{gridDim.x - 1 - blockIdx.x} * tiling.tokens;
  const auto tokens = static_cast<int>(std::min<int64_t>(tiling.tokens, params.tokens() - first_token));
  const int64_t heads = tokens * params.heads;
  const auto thread = static_cast<int>(threadIdx.x);

  for (int64_t first_pair = 0; first_pair < params.pairs; first_pair += tiling.chunk) {
    if (first_pair > 0) __syncthreads();
    // A thread keeps to one pair, so that it works out one frequency.
    const int own = thread % tiling.chunk;
    const int stride = kBlockThreads / tiling.chunk;
    if (thread / tiling.chunk < min(stride, tokens) && first_pair + own < params.pairs) {
      const double frequency = params.frequency<Real>(first_pair + own);
      for (int token = thread / tiling.chunk; token < tokens; token += stride) {
        const int64_t row = tiling.by_length.quotient(first_token + token);
        const double position = params.position(row, first_token + token - (row * params.length));
        const auto [cosine, sine] = RopeParams::rotation<Real>(position * frequency);
        const int slot = (token * tiling.chunk) + own;
        cosines[slot / Count][slot % Count] = cosine;
        sines[slot / Count][slot % Count] = sine;
      }
    }
    __syncthreads();

    const int vectors = tiling.chunk / Count;
    for (int64_t i = thread; i < heads * vectors; i += kBlockThreads) {
      const int64_t index = tiling.by_chunk_vectors.quotient(i);
      const auto vector = static_cast<int>(i - (index * vectors));
      const int64_t pair = first_pair + (vector * Count);
      if (pair >= params.pairs) continue;
      const Head<T> head(params, tiling, first_token, index);
      const int slot = (head.token * vectors) + vector;
      const int64_t low = params.interleaved ? 2 * pair : pair;
      const int64_t high = low + (params.interleaved ? Count : params.pairs);
      Pack<Real, Count> two[] = {load_widened<Count>(head.in + low), load_widened<Count>(head.in + high)};
      params.interleaved ? rotate_vectors<true>(two, cosines[slot], sines[slot])
                         : rotate_vectors<false>(two, cosines[slot], sines[slot]);
      // Outside the branch: the compiler would merge the two sides' stores, and split them into words.
      store_rounded(head.out + low, two[0]);
      store_rounded(head.out + high, two[1]);
    }
  }

  for (int64_t i = thread; i < heads * tiling.unrotated; i += kBlockThreads) {
    const int64_t index = tiling.by_unrotated.quotient(i);
    const int64_t column = (2 * params.pairs) + ((i - (index * tiling.unrotated)) * Count);
    const Head<T> head(params, tiling, first_token, index);
    *reinterpret_cast<Pack<T, Count>*>(head.out + column) = load_cs<T, Count>(head.in + column);
  }
}

}  // namespace

void RopeParams::run(Gpu device) const {
  const auto has_packs = [this](const Heads& of) {
    const auto offsets =
        static_cast<size_t>(of.batch_stride | of.token_stride | of.head_stride | width | pairs);
    return is_aligned(of.data) && offsets * element_size(dtype) % kPackBytes == 0;
  };
  visit_vector_width(dtype, has_packs(x) && has_packs(out), [&]<class T, int Count>() {
    // Enough for each thread to outweigh the wait for the rotations.
    constexpr int64_t kTileElements = int64_t{4} * kBlockThreads * Pack<T>::kCount;
    const auto chunk = static_cast<int>(std::clamp<int64_t>(pairs, 1, kBlockThreads));
    const int64_t unrotated = (width - (2 * pairs)) / Count;
    const Tiling tiling{.tokens = static_cast<int>(
                            std::clamp<int64_t>(kTileElements / (heads * width), 1, kMaxRotations / chunk)),
                        .chunk = chunk,
                        .unrotated = unrotated,
                        .by_chunk_vectors = divisor_for(chunk / Count),
                        .by_unrotated = divisor_for(unrotated),
                        .by_heads = Divisor(heads),
                        .by_length = Divisor(length)};
    launch_grid(device, {.blocks = divide_up(tokens(), tiling.tokens), .pdl = true}, rope_kernel<T, Count>,
                *this, tiling);
  });
}

}  // namespace backreel::detail
