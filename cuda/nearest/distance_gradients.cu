#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "ops/nearest/distance_gradients_params.h"

// A thread takes one pair's angle, or a few features of a gradient or of a term.
namespace backreel::detail {
namespace {

using namespace gpu;

// A thread's features lie a row's threads apart, so that a warp's accesses coalesce at any alignment.
struct RowShare {
  static constexpr int kFeatures = 4;

  int64_t features, threads;
  Divisor by_threads;

  explicit RowShare(int64_t features)
      : features(features), threads(divide_up(features, kFeatures)), by_threads(threads) {}

  // Thread i's feature n, which may be past the last.
  __device__ int64_t feature(int64_t i, int n) const { return by_threads.remainder(i) + (n * threads); }

  // All loads come before the metric's branches, and so overlap.
  template <class T>
  __device__ void add(int64_t i, const GradientTerm<T>& term, Wide<T> (&sums)[kFeatures]) const {
    if (term.is_zero()) return;
    T own[kFeatures];
    T other[kFeatures];
#pragma unroll
    for (int n = 0; n < kFeatures; ++n) {
      own[n] = term.own[std::min(feature(i, n), features - 1)];
      other[n] = term.other[std::min(feature(i, n), features - 1)];
    }
#pragma unroll
    for (int n = 0; n < kFeatures; ++n) sums[n] += term.of(own[n], other[n]);
  }

  template <class Sum>
  __device__ void store(int64_t i, const Sum (&sums)[kFeatures], void* matrix) const {
#pragma unroll
    for (int n = 0; n < kFeatures; ++n) {
      if (feature(i, n) < features) {
        static_cast<Sum*>(matrix)[(by_threads.quotient(i) * features) + feature(i, n)] = sums[n];
      }
    }
  }
};

template <class T>
struct MeasureAngle {
  AnglesParams params;

  __device__ void operator()(int64_t pair) const { params.pairs.angles[pair] = params.angle_of<T>(pair); }
};

template <class T>
struct SumQueryTerms {
  QueryGradientParams params;
  RowShare share;

  __device__ void operator()(int64_t i) const {
    const NeighbourPairs& pairs = params.pairs;
    const int64_t query = share.by_threads.quotient(i);
    Wide<T> sums[RowShare::kFeatures] = {};
    for (int64_t pair = query * pairs.k; pair < (query + 1) * pairs.k; ++pair) {
      share.add(i, pairs.term<T>(NeighbourPairs::Side::query, query, pair), sums);
    }
    share.store(i, sums, params.dx);
  }
};

template <class T>
struct WritePointTerm {
  PointTermsParams params;
  RowShare share;
  Divisor by_k;

  __device__ void operator()(int64_t i) const {
    const int64_t position = share.by_threads.quotient(i);
    const int64_t pair = params.chunk.begin + position;
    Wide<T> terms[RowShare::kFeatures] = {};
    share.add(i, params.pairs.term<T>(NeighbourPairs::Side::point, by_k.quotient(pair), pair), terms);
    share.store(i, terms, params.terms);
    if (share.by_threads.remainder(i) == 0) params.rows[position] = params.row_of(pair);
  }
};

}  // namespace

void AnglesParams::run(Gpu device) const {
  visit_float(pairs.dtype,
              [&]<class T>() { launch_for_each(device, pairs.queries * pairs.k, MeasureAngle<T>{*this}); });
}

void QueryGradientParams::run(Gpu device) const {
  const RowShare share(pairs.features);
  visit_float(pairs.dtype, [&]<class T>() {
    launch_for_each(device, pairs.queries * share.threads, SumQueryTerms<T>{*this, share});
  });
}

void PointTermsParams::run(Gpu device) const {
  const RowShare share(pairs.features);
  visit_float(pairs.dtype, [&]<class T>() {
    launch_for_each(device, chunk.size() * share.threads, WritePointTerm<T>{*this, share, Divisor(pairs.k)});
  });
}

}  // namespace backreel::detail
