#pragma once

#include "ops/attention/cpu/product.h"
#include "ops/attention/cpu/softmax.h"

// Decoding, where rows are too few to fill the lanes or to repay a copy of k and v. Lanes run along the
// features, and a task reads its keys in place, for all groups at once, as they lie in a cache.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Lane i is the sum of the lanes of vector i. It is a transposition that adds as it goes.
template <class W>
[[gnu::always_inline]] inline Vector<W> sums_of_lanes(Square<W> x) {
  using namespace transposition;
  constexpr int kBlock = kBlockBytes / sizeof(W);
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

// Some keys of one group's k or v, with a width of whole vectors.
template <class T>
struct Slab {
  Rows<T> rows;
  int64_t keys, width;
};

// scores [Height, keys] = q times k transposed. The last key stands in for those that fill up a vector.
template <int Height, class T, class W = Wide<T>>
void score_slab(Rows<W> q, Slab<T> k, Rows<W> scores, Prefetcher& ahead) {
  Prefetcher local = ahead;  // A copy aliases no store, so it stays in registers.
  const int64_t lines = divide_up(2 * k.width * sizeof(T), Prefetcher::kLineBytes);
  for (int64_t first = 0; first < k.keys; first += kLanes<W>) {
    std::array<Square<W>, Height> products;
#pragma GCC unroll 1
    for (int key = 0; key < kLanes<W>; key += 2) {
      local.fetch(lines);
      const T* even = k.rows[std::min(first + key, k.keys - 1)];
      const T* odd = k.rows[std::min(first + key + 1, k.keys - 1)];
      std::array<std::array<Vector<W>, 2>, Height> sums{};
      for (int64_t i = 0; i < k.width; i += kLanes<W>) {
#pragma GCC unroll 4
        for (int row = 0; row < Height; ++row) {
          sums[row][0] = multiply_add(load(q[row] + i), load_wide(even + i), sums[row][0]);
          sums[row][1] = multiply_add(load(q[row] + i), load_wide(odd + i), sums[row][1]);
        }
      }
#pragma GCC unroll 4
      for (int row = 0; row < Height; ++row) {
        products[row][key] = sums[row][0];
        products[row][key + 1] = sums[row][1];
      }
    }
#pragma GCC unroll 1
    for (int row = 0; row < Height; ++row) store(scores[row] + first, sums_of_lanes<W>(products[row]));
  }
  ahead = local;
}

// out [Height, width] += weights times v.
template <int Height, class T, class W = Wide<T>>
void add_slab(Rows<W> weights, Slab<T> v, Rows<W> out, Prefetcher& ahead) {
  Prefetcher local = ahead;
  const int64_t lines = divide_up(v.keys * 2 * kLanes<W> * sizeof(T), Prefetcher::kLineBytes);
  for (int64_t i = 0; i < v.width; i += 2 * kLanes<W>) {
    local.fetch(lines);
    multiply_tile<Height, 2>(as_is(weights), v.rows.from(0, i), v.keys, out.from(0, i), kOnes<W>.data());
  }
  ahead = local;
}

template <class T>
void multiply_slab(bool is_v, int64_t rows, Rows<Wide<T>> a, Slab<T> b, Rows<Wide<T>> c, Prefetcher ahead) {
  static constexpr std::array kKernels{
      std::array{score_slab<1, T>, score_slab<2, T>, score_slab<3, T>, score_slab<4, T>},
      std::array{add_slab<1, T>, add_slab<2, T>, add_slab<3, T>, add_slab<4, T>}};
  for (int64_t row = 0; row < rows; row += 4) {
    kKernels[is_v ? 1 : 0][std::min<int64_t>(rows - row, 4) - 1](a.from(row), b, c.from(row), ahead);
  }
}

template <class T>
class DecodeWorker {
 public:
  using W = Wide<T>;

  DecodeWorker(AttentionPlan& plan, RowAccess<W> access)
      : params_(plan.params()), access_(access), results_(plan, access) {}

  void run(const AttentionTask& task) {
    const int64_t rows = task.rows.size();
    Workspace<W> memory;
    const Rows<W> q = memory.take_rows(params_.groups * rows, whole(params_.width));
    const Rows<W> out = memory.take_rows(params_.groups * rows, whole(params_.value_width));
    const Rows<W> scores = memory.take_rows(params_.groups * rows, task.keys.size());
    const Rows<W> staging =
        memory.take_rows(std::min(kStep, task.keys.size()), std::max(q.stride, out.stride));
    W* sums = memory.take(params_.groups * rows);

    std::fill(q.first, q[params_.groups * rows], W{0});
    std::fill(out.first, out[params_.groups * rows], W{0});
    for (int64_t group = 0; group < params_.groups; ++group) {
      access_.read_rows(params_.q, params_.width, task, group, task.rows, q.from(group * rows));
    }
    W* maxima = memory.take(params_.groups * rows);
    sweep(task, false, q, scores, staging);
    for (int64_t i = 0; i < params_.groups * rows; ++i) {
      const int64_t row = task.rows.begin + (i % rows);
      weigh(task.keys, task.keys_of({row, row + 1}, task.keys), scores[i], maxima[i], sums[i]);
    }
    sweep(task, true, out, scores, staging);
    for (int64_t i = 0; i < params_.groups * rows; ++i) {
      results_.put(task, i / rows, task.rows.begin + (i % rows), out[i], maxima[i], sums[i]);
    }
    results_.finish(task, out.first);
  }

 private:
  static constexpr int64_t kStep = AttentionPlan::kDecodeStep;

  static int64_t whole(int64_t width) { return round_up(width, 2 * kLanes<W>); }

  // Works out the scores from q and k, or `features` from the weights and v.
  void sweep(const AttentionTask& task, bool is_v, Rows<W> features, Rows<W> scores, Rows<W> staging) const {
    const Heads& x = is_v ? params_.v : params_.k;
    const int64_t width = is_v ? params_.value_width : params_.width;
    const int64_t rows = task.rows.size();
    const auto slab_at = [&](bool of_v, int64_t key, int64_t group) {
      const Heads& heads = of_v ? params_.v : params_.k;
      return Slab<T>{{heads.at<T>(task.problem.batch, task.problem.start + key, group), heads.token_stride},
                     std::min(kStep, task.keys.end - key),
                     of_v ? params_.value_width : params_.width};
    };
    for (int64_t key = task.keys.begin; key < task.keys.end; key += kStep) {
      for (int64_t group = 0; group < params_.groups; ++group) {
        const Slab<T> slab = slab_at(is_v, key, group);
        const Slab<T> next = key + kStep < task.keys.end ? slab_at(is_v, key + kStep, group)
                                                         : slab_at(true, task.keys.begin, group);
        const Prefetcher ahead(next.rows.first, next.width, next.keys, next.rows.stride);
        Rows<W> a = features.from(group * rows);
        Rows<W> c = scores.from(group * rows, key - task.keys.begin);
        if (is_v) std::swap(a, c);
        if (width == whole(width)) {
          multiply_slab(is_v, rows, a, slab, c, ahead);
        } else {
          std::fill(staging.first, staging[slab.keys], W{0});
          access_.read_keys(x, width, task, group, {key, key + slab.keys}, staging);
          multiply_slab<W>(is_v, rows, a, {staging, slab.keys, whole(width)}, c, ahead);
        }
      }
    }
  }

  // Turns a row's scores into weights.
  void weigh(Range keys, Range seen, W* scores, W& max, W& sum) const {
    W* const end = scores + round_up(keys.size(), kLanes<W>);
    std::fill(scores, scores + (seen.begin - keys.begin), kMasked<W>);
    std::fill(scores + (seen.end - keys.begin), end, kMasked<W>);
    Vector<W> maxima = broadcast(kNoMax<W>);
    for (const W* at = scores; at != end; at += kLanes<W>) maxima = greater(load(at), maxima);
    max = -min_lane(-maxima);
    maxima = broadcast(max);
    const Weight<W> weight(params_.scale);
    Vector<W> sums{};
    for (W* at = scores; at != end; at += kLanes<W>) {
      const Vector<W> weights = weight(load(at), maxima);
      store(at, weights);
      sums += weights;
    }
    sum = sum_of_lanes(sums);
  }

  const AttentionParams& params_;
  RowAccess<W> access_;
  Results<W> results_;
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END
