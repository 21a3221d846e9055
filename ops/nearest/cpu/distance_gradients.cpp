#include <algorithm>

#include "core/cpu/parallel.h"
#include "core/kernels/visit_dtype.h"
#include "ops/nearest/distance_gradients_params.h"

namespace backreel::detail {
namespace {

// Sums the terms of some of one query's pairs. Out of line, so that its loops are compiled once.
template <class T>
[[gnu::noinline]] void sum_terms(const NeighbourPairs& pairs, NeighbourPairs::Side side, int64_t query,
                                 Range range, Wide<T>* sums) {
  const int64_t features = pairs.features;
  std::fill_n(sums, features, 0);
  for (int64_t pair = range.begin; pair < range.end; ++pair) {
    const GradientTerm<T> term = pairs.term<T>(side, query, pair);
    if (term.is_zero()) continue;
    for (int64_t feature = 0; feature < features; ++feature) sums[feature] += term[feature];
  }
}

}  // namespace

void AnglesParams::run(Cpu /*cpu*/) const {
  visit_float(pairs.dtype, [&]<class T>() {
    cpu::parallel_for_each(pairs.queries * pairs.k, pairs.features,
                           [&](int64_t pair) { pairs.angles[pair] = angle_of<T>(pair); });
  });
}

void QueryGradientParams::run(Cpu /*cpu*/) const {
  visit_float(pairs.dtype, [&]<class T>() {
    cpu::parallel_for_each(pairs.queries, pairs.k * pairs.features, [&](int64_t query) {
      sum_terms<T>(pairs, NeighbourPairs::Side::query, query, {query * pairs.k, (query + 1) * pairs.k},
                   static_cast<Wide<T>*>(dx) + (query * pairs.features));
    });
  });
}

void PointTermsParams::run(Cpu /*cpu*/) const {
  visit_float(pairs.dtype, [&]<class T>() {
    cpu::parallel_for_each(chunk.size(), pairs.features, [&](int64_t i) {
      const int64_t pair = chunk.begin + i;
      rows[i] = row_of(pair);
      sum_terms<T>(pairs, NeighbourPairs::Side::point, pair / pairs.k, {pair, pair + 1},
                   static_cast<Wide<T>*>(terms) + (i * pairs.features));
    });
  });
}

}  // namespace backreel::detail
