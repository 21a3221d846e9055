#include <limits>

#include "cuda/attention/sparse/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/warp.cuh"

// Plain sparse attention, for every type and width. Each step is a launch, and passes the next a weight for
// each head and listed key. Keys are read where they lie. A thread has four results that share their loads.
namespace backreel::detail::gpu {
namespace {

constexpr int kOwn = 4;

// What every step knows.
template <class T>
struct Chunk {
  using W = Wide<T>;
  using List = SparseAttentionParams::List;

  SparseAttentionParams params;
  KeyLists lists;
  SoftmaxStatistics<W>* statistics;  // Of the chunk's first head.

  BACKREEL_HOST_DEVICE int64_t heads() const { return params.heads_per_group(); }
  BACKREEL_HOST_DEVICE int64_t rows() const { return lists.numbers.size() * heads(); }
  BACKREEL_HOST_DEVICE int64_t head_tiles() const { return divide_up(heads(), kOwn); }

  __device__ List list(int64_t own) const { return params.list(lists.numbers.begin + own); }
  // Heads past the last repeat it.
  __device__ int64_t head_at(int64_t tile, int i) const { return std::min((tile * kOwn) + i, heads() - 1); }
  // In a [lists, heads, count] array.
  __device__ int64_t weight_at(int64_t own, int64_t head, int64_t slot) const {
    return (((own * heads()) + head) * params.count) + slot;
  }
};

template <int Count, class T>
__device__ Pack<Wide<T>, Count> load(const T* first) {
  return widened(*reinterpret_cast<const Pack<T, Count>*>(first));
}

// sums[i] += weight(i, j) * row(j), for each j below n. Partial sums keep a long list's error small.
template <class W, int Count>
__device__ void add_weighted(Pack<W, Count> (&sums)[kOwn], int64_t n, const auto& weight, const auto& row) {
  constexpr int kPartLength = 64;
  for (int64_t first = 0; first < n; first += kPartLength) {
    Pack<W, Count> parts[kOwn] = {};
#pragma unroll 2
    for (int64_t j = first; j < std::min(first + kPartLength, n); ++j) {
      const Pack<W, Count> terms = load<Count>(row(j));
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const W factor = weight(i, j);
#pragma unroll
        for (int e = 0; e < Count; ++e) parts[i][e] = fma(factor, terms[e], parts[i][e]);
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn * Count; ++i) sums[i / Count][i % Count] += parts[i / Count][i % Count];
  }
}

// Of q and k, or of dy and v. A thread takes a slot and four heads.
template <class T, int Count>
struct DotProducts : Chunk<T> {
  Heads rows, table;
  int64_t width;
  Wide<T>* products;

  int64_t threads() const { return this->lists.numbers.size() * this->head_tiles() * this->params.count; }

  __device__ void operator()(int64_t thread) const {
    const int64_t slot = thread % this->params.count, tile = thread / this->params.count % this->head_tiles();
    const int64_t own = thread / this->params.count / this->head_tiles();
    if (slot >= this->lists.lengths[own]) return;
    const auto list = this->list(own);
    const T* const key = table.at<T>(list.batch, this->lists.keys_of(own)[slot], list.group);
    Wide<T> sums[kOwn] = {};
    for (int64_t column = 0; column < width; column += Count) {
      const auto right = load<Count>(key + column);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const auto left =
            load<Count>(SparseAttentionParams::head_of<T>(rows, list, this->head_at(tile, i)) + column);
#pragma unroll
        for (int e = 0; e < Count; ++e) sums[i] = fma(left[e], right[e], sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) products[this->weight_at(own, this->head_at(tile, i), slot)] = sums[i];
  }
};

// Turns scores into probabilities, and in backward dP into the gradient of the unscaled scores. A warp takes
// a head.
template <class T>
struct Softmax : Chunk<T> {
  using W = Wide<T>;

  W* scores;
  W* dp;  // Null in forward.

  int64_t threads() const { return this->rows() * kWarpThreads; }

  __device__ void operator()(int64_t thread) const {
    const int64_t row = thread / kWarpThreads, first = row * this->params.count;
    const int64_t end = first + this->lists.lengths[row / this->heads()];
    const auto scale = static_cast<W>(this->params.scale);
    const auto reduce = [&](W value, const auto& term, const auto& combine) {
      for (int64_t i = first + lane_index(); i < end; i += kWarpThreads) value = combine(value, term(i));
      return warp_reduce<kWarpThreads>(value, combine);
    };
    const auto plus = [](W a, W b) { return a + b; };
    const W top = reduce(
        std::numeric_limits<W>::lowest(), [&](int64_t i) { return scores[i]; },
        [](W a, W b) { return fmax(a, b); });
    const W sum = reduce(0, [&](int64_t i) { return scores[i] = std::exp(scale * (scores[i] - top)); }, plus);
    const W delta = reduce(
        0,
        [&](int64_t i) {
          scores[i] = sum == 0 ? 0 : scores[i] / sum;
          return dp != nullptr ? scores[i] * dp[i] : 0;
        },
        plus);
    if (dp == nullptr) {
      this->statistics[row] = {sum == 0 ? 0 : top, sum};
      return;
    }
    for (int64_t i = first + lane_index(); i < end; i += kWarpThreads) {
      dp[i] = scores[i] * scale * (dp[i] - delta);
    }
  }
};

// Over a list: the result from v, or dq from k. A thread takes a vector of columns and four heads.
template <class T, int Count>
struct SumKeys : Chunk<T> {
  const Wide<T>* weights;
  Heads table, result;
  int64_t vectors;

  int64_t threads() const { return this->lists.numbers.size() * this->head_tiles() * vectors; }

  __device__ void operator()(int64_t thread) const {
    const int64_t column = thread % vectors * Count, tile = thread / vectors % this->head_tiles();
    const int64_t own = thread / vectors / this->head_tiles();
    const auto list = this->list(own);
    Pack<Wide<T>, Count> sums[kOwn] = {};
    add_weighted(
        sums, this->lists.lengths[own],
        [&](int i, int64_t slot) { return weights[this->weight_at(own, this->head_at(tile, i), slot)]; },
        [&](int64_t slot) {
          return table.at<T>(list.batch, this->lists.keys_of(own)[slot], list.group) + column;
        });
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int64_t head = this->head_at(tile, i);
      // Weights of 0 times an infinity must not reach a row that attends to nothing.
      if (this->statistics[(own * this->heads()) + head].sum == 0) sums[i] = {};
      store_rounded(SparseAttentionParams::head_of<T>(result, list, head) + column, sums[i]);
    }
  }
};

// Over the heads: the terms of dk from q, of dv from dy, or of both. A thread takes a vector of columns and
// four slots.
template <class T, int Count>
struct SumHeads : Chunk<T> {
  struct Source {
    const Wide<T>* weights;
    Heads rows;
    int64_t width;
  };

  Source sources[2];  // The second is no wider than the first.
  void* terms;

  BACKREEL_HOST_DEVICE int64_t vectors() const { return sources[0].width / Count; }
  BACKREEL_HOST_DEVICE int64_t slot_tiles() const { return divide_up(this->params.count, kOwn); }
  int64_t threads() const { return this->lists.numbers.size() * slot_tiles() * vectors(); }

  __device__ void operator()(int64_t thread) const {
    const int64_t column = thread % vectors() * Count, first = thread / vectors() % slot_tiles() * kOwn;
    const int64_t own = thread / vectors() / slot_tiles(), last = this->lists.lengths[own] - 1;
    if (first > last) return;
    const auto list = this->list(own);
    const auto slot = [&](int i) { return std::min(first + i, last); };
    Pack<Wide<T>, Count> sums[kOwn] = {};
#pragma unroll 1
    for (const Source& source : sources) {
      add_weighted(
          sums, column < source.width ? this->heads() : 0,
          [&](int i, int64_t head) { return source.weights[this->weight_at(own, head, slot(i))]; },
          [&](int64_t head) { return SparseAttentionParams::head_of<T>(source.rows, list, head) + column; });
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int64_t pair = (own * this->params.count) + slot(i);
      store_rounded(static_cast<GpuTerm<T>*>(terms) + (pair * sources[0].width) + column, sums[i]);
    }
  }
};

void launch_step(Gpu device, const auto& step) {
  if (step.threads() > 0) launch_for_each(device, step.threads(), step);
}

// Calls body<T, Count>(chunk).
void visit_chunk(Gpu device, const SparseAttentionParams& params, const KeyLists& lists, const auto& body) {
  const bool has_packs = (params.width | params.value_width) * element_size(params.dtype) % kPackBytes == 0;
  visit_vector_width(params.dtype, has_packs, [&]<class T, int Count>() {
    using Statistics = SoftmaxStatistics<Wide<T>>;
    Chunk<T> chunk{params, lists, static_cast<Statistics*>(params.statistics)};
    const bool are_wanted = params.statistics != nullptr;
    const Scratch<Statistics> unwanted(device, are_wanted ? 0 : chunk.rows());
    chunk.statistics =
        are_wanted ? chunk.statistics + (lists.numbers.begin * chunk.heads()) : unwanted.data();
    body.template operator()<T, Count>(chunk);
  });
}

}  // namespace

void launch_plain_sparse_attention(Gpu device, const SparseAttentionParams& params, const KeyLists& lists) {
  visit_chunk(device, params, lists, [&]<class T, int Count>(const Chunk<T>& chunk) {
    const Scratch<Wide<T>> p(device, chunk.rows() * params.count);
    launch_step(device, DotProducts<T, Count>{chunk, params.q, params.k, params.width, p.data()});
    launch_step(device, Softmax<T>{chunk, p.data(), nullptr});
    launch_step(device, SumKeys<T, Count>{chunk, p.data(), params.v, params.out, params.value_width / Count});
  });
}

void launch_plain_sparse_backward(Gpu device, const SparseAttentionBackwardParams& backward,
                                  const KeyLists& lists) {
  const SparseAttentionParams& params = backward.forward;
  visit_chunk(device, params, lists, [&]<class T, int Count>(const Chunk<T>& chunk) {
    const Scratch<Wide<T>> p(device, chunk.rows() * params.count), ds(device, chunk.rows() * params.count);
    launch_step(device, DotProducts<T, Count>{chunk, params.q, params.k, params.width, p.data()});
    launch_step(device, DotProducts<T, Count>{chunk, backward.dy, params.v, params.value_width, ds.data()});
    launch_step(device, Softmax<T>{chunk, p.data(), ds.data()});
    launch_step(device, SumKeys<T, Count>{chunk, ds.data(), params.k, backward.dq, params.width / Count});

    using Terms = SumHeads<T, Count>;
    const typename Terms::Source of_k{ds.data(), params.q, params.width};
    const typename Terms::Source of_v{p.data(), backward.dy, params.value_width}, none{};
    if (backward.dk_terms != nullptr) {
      launch_step(device, Terms{chunk, {of_k, backward.folds_dv ? of_v : none}, backward.dk_terms});
    }
    if (backward.dv_terms != nullptr) launch_step(device, Terms{chunk, {of_v, none}, backward.dv_terms});
  });
}

}  // namespace backreel::detail::gpu
