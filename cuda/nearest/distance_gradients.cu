#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "ops/nearest/distance_gradients_params.h"

// A thread takes one pair's angle, or one element of a gradient or of a term.
namespace backreel::detail {
namespace {

using namespace gpu;

template <class T>
struct MeasureAngle {
  AnglesParams params;

  __device__ void operator()(int64_t pair) const { params.pairs.angles[pair] = params.angle_of<T>(pair); }
};

template <class T>
struct SumQueryTerms {
  QueryGradientParams params;
  Divisor by_features;

  __device__ void operator()(int64_t i) const {
    const NeighbourPairs& pairs = params.pairs;
    const int64_t query = by_features.quotient(i);
    const int64_t feature = by_features.remainder(i);
    Wide<T> sum = 0;
    for (int64_t pair = query * pairs.k; pair < (query + 1) * pairs.k; ++pair) {
      const GradientTerm<T> term = pairs.term<T>(NeighbourPairs::Side::query, query, pair);
      if (!term.is_zero()) sum += term[feature];
    }
    static_cast<Wide<T>*>(params.dx)[i] = sum;
  }
};

template <class T>
struct WritePointTerm {
  PointTermsParams params;
  Divisor by_features, by_k;

  __device__ void operator()(int64_t i) const {
    const int64_t position = by_features.quotient(i);
    const int64_t feature = by_features.remainder(i);
    const int64_t pair = params.chunk.begin + position;
    const GradientTerm<T> term = params.pairs.term<T>(NeighbourPairs::Side::point, by_k.quotient(pair), pair);
    static_cast<Wide<T>*>(params.terms)[i] = term.is_zero() ? 0 : term[feature];
    if (feature == 0) params.rows[position] = params.row_of(pair);
  }
};

}  // namespace

void AnglesParams::run(Gpu device) const {
  visit_float(pairs.dtype,
              [&]<class T>() { launch_for_each(device, pairs.queries * pairs.k, MeasureAngle<T>{*this}); });
}

void QueryGradientParams::run(Gpu device) const {
  visit_float(pairs.dtype, [&]<class T>() {
    launch_for_each(device, pairs.queries * pairs.features, SumQueryTerms<T>{*this, Divisor(pairs.features)});
  });
}

void PointTermsParams::run(Gpu device) const {
  visit_float(pairs.dtype, [&]<class T>() {
    launch_for_each(device, chunk.size() * pairs.features,
                    WritePointTerm<T>{*this, Divisor(pairs.features), Divisor(pairs.k)});
  });
}

}  // namespace backreel::detail
