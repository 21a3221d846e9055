#include <algorithm>

#include "core/cpu/parallel.h"
#include "core/cpu/vectorised.h"
#include "core/kernels/visit_dtype.h"
#include "ops/nearest/distance_gradients_params.h"

namespace backreel::detail {
namespace {

using Side = NeighbourPairs::Side;

// Calls body(rows) on parts of `count` rows that cost about `elements` elements each. Widening f16 is slow
// without wide vectors.
template <class T>
void for_each_part(int64_t count, int64_t elements, const auto& body) {
  cpu::parallel_for(count, cpu::grain_for(elements), [&](int64_t begin, int64_t end) {
    cpu::vectorised<std::is_same_v<T, Half>>([=] { body(Range{begin, end}); });
  });
}

template <class T>
void add_term(const GradientTerm<T>& term, int64_t features, Wide<T>* sums) {
  if (term.is_zero()) return;
  BACKREEL_INDEPENDENT_ITERATIONS
  for (int64_t feature = 0; feature < features; ++feature) {
    sums[feature] += term.of(term.own[feature], term.other[feature]);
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
    for_each_part<T>(pairs.queries, pairs.k * pairs.features, [*this](Range queries) {
      Wide<T>* sums = static_cast<Wide<T>*>(dx) + (queries.begin * pairs.features);
      std::fill_n(sums, queries.size() * pairs.features, 0);
      for (int64_t query = queries.begin; query < queries.end; ++query, sums += pairs.features) {
        for (int64_t pair = query * pairs.k; pair < (query + 1) * pairs.k; ++pair) {
          add_term(pairs.term<T>(Side::query, query, pair), pairs.features, sums);
        }
      }
    });
  });
}

void PointTermsParams::run(Cpu /*cpu*/) const {
  visit_float(pairs.dtype, [&]<class T>() {
    for_each_part<T>(chunk.size(), pairs.features, [*this](Range part) {
      Wide<T>* term = static_cast<Wide<T>*>(terms) + (part.begin * pairs.features);
      std::fill_n(term, part.size() * pairs.features, 0);
      for (int64_t i = part.begin; i < part.end; ++i, term += pairs.features) {
        const int64_t pair = chunk.begin + i;
        rows[i] = row_of(pair);
        add_term(pairs.term<T>(Side::point, pair / pairs.k, pair), pairs.features, term);
      }
    });
  });
}

}  // namespace backreel::detail
