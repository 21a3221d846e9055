#pragma once

#include "ops/attention/cpu/product.h"
#include "ops/attention/cpu/softmax.h"

// Decoding, where rows are too few to fill the lanes or to repay a copy of k and v. Lanes run along the
// features, and a task reads its keys in place, for all groups at once, as they lie in a cache.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Lane i is the sum of the lanes of vector i. It is a transposition that adds as it goes.
template <class W>
[[gnu::always_inline]] inline Vector<W> sums_of_lanes(const Square<W>& vectors) {
  using namespace transposition;
  Square<W> x;  // GCC would copy a whole array in pieces that are too small to forward.
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<W>; ++i) x[i] = load(reinterpret_cast<const W*>(&vectors[i]));
  constexpr int kBlock = kBlockLanes<W>;
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes<W>>();
#pragma GCC unroll 2
  for (int step = kBlock / 2; step > 0; step /= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<W>; ++i) {
      if (i % kBlock >= step) continue;
      x[i] = interleave<kBlock, 0>(x[i], x[i + step], kEachLane) +
             interleave<kBlock, 1>(x[i], x[i + step], kEachLane);
    }
  }
#pragma GCC unroll 2
  for (int step = kBlock; step < kLanes<W>; step *= 2) {
#pragma GCC unroll 2
    for (int i = 0; i < kLanes<W>; i += 2 * step) {
      x[i] = alternate_blocks<kBlock, 0>(x[i], x[i + step], kEachLane) +
             alternate_blocks<kBlock, 1>(x[i], x[i + step], kEachLane);
    }
  }
  return x[0];
}

// Or GCC loads it again for each use.
template <class V>
[[gnu::always_inline]] inline V in_register(V x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

template <class W>
int64_t in_pairs(int64_t width) {
  return round_up(width, 2 * kLanes<W>);
}

// Some keys of one group's k or v, with a width of whole pairs of vectors.
struct Slab {
  const void* first;
  int64_t stride, keys, width;
  const char* ahead;  // Where to prefetch as many bytes as the slab has.

  template <class T>
  Rows<const T> rows() const {
    return {static_cast<const T*>(first), stride};
  }
};

// scores [Height, keys] = q times k transposed. The last key stands in for those that fill up a vector.
template <int Height, class T, class W = Wide<T>>
void score_slab(const Rows<W>& q_rows, const Slab& slab, const Rows<W>& scores) {
  const Rows<W> q = q_rows;
  Slab k = slab;
  for (int64_t first = 0; first < k.keys; first += kLanes<W>) {
    std::array<Square<W>, Height> products;
#pragma GCC unroll 1
    for (int key = 0; key < kLanes<W>; key += 2) {
      const T* even = k.rows<T>()[std::min(first + key, k.keys - 1)];
      const T* odd = k.rows<T>()[std::min(first + key + 1, k.keys - 1)];
      std::array<std::array<Vector<W>, 2>, Height> sums{};
      int64_t i = 0;
      do {
        prefetch_next<4 * kLanes<W> * sizeof(T)>(k.ahead);
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half, i += kLanes<W>) {
          const Vector<W> of_even = load_wide(even + i);
          const Vector<W> of_odd = load_wide(odd + i);
#pragma GCC unroll 4
          for (int row = 0; row < Height; ++row) {
            const Vector<W> of_q = in_register(load(q[row] + i));
            sums[row][0] = multiply_add(of_q, of_even, sums[row][0]);
            sums[row][1] = multiply_add(of_q, of_odd, sums[row][1]);
          }
        }
      } while (i < k.width);
#pragma GCC unroll 4
      for (int row = 0; row < Height; ++row) {
        products[row][key] = sums[row][0];
        products[row][key + 1] = sums[row][1];
      }
    }
#pragma GCC unroll 1
    for (int row = 0; row < Height; ++row) store(scores[row] + first, sums_of_lanes<W>(products[row]));
  }
}

// out [Height, width] += weights times v.
template <int Height, class T, class W = Wide<T>>
void add_slab(const Rows<W>& out, const Slab& slab, const Rows<W>& weights) {
  Slab v = slab;
  for (int64_t i = 0; i < v.width; i += 2 * kLanes<W>) {
    multiply_tile<Height, 2>(as_is(weights), v.rows<T>().from(0, i), v.keys, out.from(0, i), kOnes<W>.data(),
                             v.ahead);
  }
}

// For k and for v, by height.
template <class W>
using SlabKernels = std::array<std::array<decltype(&add_slab<1, W>), 4>, 2>;

template <class T>
constexpr SlabKernels<Wide<T>> kSlabKernels{
    {{score_slab<1, T>, score_slab<2, T>, score_slab<3, T>, score_slab<4, T>},
     {add_slab<1, T>, add_slab<2, T>, add_slab<3, T>, add_slab<4, T>}}};

// Turns a row's scores into weights, which are 0 outside `seen` up to the end of a vector.
template <class W>
[[gnu::noinline]] SoftmaxStatistics<W> weigh_row(W* scores, int64_t keys, Range seen, double scale) {
  W* const end = scores + round_up(keys, kLanes<W>);
  std::fill(scores, scores + seen.begin, kMasked<W>);
  std::fill(scores + seen.end, end, kMasked<W>);
  Vector<W> maxima = broadcast(kNoMax<W>);
  for (const W* at = scores; at != end; at += kLanes<W>) maxima = greater(load(at), maxima);
  const W max = -min_lane(-maxima);
  maxima = broadcast(max);
  const Weight<W> weight(scale);
  Vector<W> sums{};
  for (W* at = scores; at != end; at += kLanes<W>) {
    const Vector<W> weights = weight(load(at), maxima);
    store(at, weights);
    sums += weights;
  }
  return {max, sum_of_lanes(sums)};
}

template <class W>
class DecodeWorker {
 public:
  DecodeWorker(AttentionPlan& plan, RowAccess<W> access, const SlabKernels<W>& kernels)
      : params_(plan.params()), access_(access), kernels_(kernels), results_(plan, access) {}

  void run(const AttentionTask& task) const {
    const int64_t rows = task.rows.size();
    const int64_t all_rows = params_.groups * rows;
    Workspace<W> memory;
    const Rows<W> q = memory.take_rows(all_rows, in_pairs<W>(params_.width));
    const Rows<W> out = memory.take_rows(all_rows, in_pairs<W>(params_.value_width));
    const Rows<W> scores = memory.take_rows(all_rows, task.keys.size());
    const Rows<W> staging =
        memory.take_rows(std::min(kStep, task.keys.size()), std::max(q.stride, out.stride));
    W* max = memory.take(all_rows);
    W* sum = memory.take(all_rows);

    std::fill(q.first, q[all_rows], W{0});
    std::fill(out.first, out[all_rows], W{0});
    for (int64_t group = 0; group < params_.groups; ++group) {
      access_.read_rows(params_.q, params_.width, task, group, task.rows, q.from(group * rows));
    }
    sweep(task, false, q, scores, staging);
    for (int64_t i = 0; i < all_rows; ++i) {
      const int64_t row = task.rows.begin + (i % rows);
      const Range seen = task.keys_of({row, row + 1}, task.keys);
      const SoftmaxStatistics<W> statistics =
          weigh_row(scores[i], task.keys.size(), {seen.begin - task.keys.begin, seen.end - task.keys.begin},
                    params_.scale);
      max[i] = statistics.max;
      sum[i] = statistics.sum;
    }
    sweep(task, true, out, scores, staging);
    for (int64_t i = 0; i < all_rows; ++i) {
      results_.put(task, i / rows, task.rows.begin + (i % rows), out[i], max[i], sum[i]);
    }
    results_.finish(task, out.first);
  }

 private:
  static constexpr int64_t kStep = AttentionPlan::kDecodeStep;

  // Works out the scores from k and `features`, or `features` from the weights and v.
  [[gnu::noinline]] void sweep(const AttentionTask& task, bool is_v, Rows<W> features, Rows<W> scores,
                               Rows<W> staging) const {
    const Heads& x = is_v ? params_.v : params_.k;
    const int64_t width = is_v ? params_.value_width : params_.width;
    const int64_t rows = task.rows.size();
    const auto address = [&](const Heads& of, int64_t group, int64_t key) {
      return address_of(of, place_of_key(task, group, key), access_.element_bytes);
    };
    // The groups share out the prefetching of the next step, in the order of its addresses.
    const int64_t share_bytes =
        (x.head_stride < x.token_stride ? kStep * width : x.head_stride) * access_.element_bytes;
    for (int64_t key = task.keys.begin; key < task.keys.end; key += kStep) {
      const Range keys{key, task.keys.clamp(key + kStep)};
      const char* ahead =
          keys.end < task.keys.end ? address(x, 0, keys.end) : address(params_.v, 0, task.keys.begin);
      for (int64_t group = 0; group < params_.groups; ++group, ahead += share_bytes) {
        Slab slab{address(x, group, key), x.token_stride, keys.size(), width, ahead};
        const SlabKernels<W>* kernels = &kernels_;
        if (width != in_pairs<W>(width)) {  // In place, the kernels would read past a row.
          std::fill(staging.first, staging[keys.size()], W{0});
          access_.read_keys(x, width, task, group, keys, staging);
          slab = {staging.first, staging.stride, keys.size(), in_pairs<W>(width), ahead};
          kernels = &kSlabKernels<W>;
        }
        for (int64_t row = group * rows, left = rows; left > 0; row += 4, left -= 4) {
          (*kernels)[is_v ? 1 : 0][std::min<int64_t>(left, 4) - 1](features.from(row), slab,
                                                                   scores.from(row, key - task.keys.begin));
        }
      }
    }
  }

  const AttentionParams& params_;
  RowAccess<W> access_;
  const SlabKernels<W>& kernels_;
  Results<W> results_;
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
