#pragma once

#include <backreel/knn.h>

#include "bench/harness/benchmark.h"

// What the benchmarks of nearest, knn, KnnIndex and kmeans share.
namespace bench {

struct SearchShape {
  std::int64_t queries, points, features, groups = 1, k = 1;

  // Of every query with every point of its group.
  double multiply_adds() const;
};

Switch direct_switch();
std::vector<Switch> metric_switches();
std::string why_invalid_search(const Case& c, const SearchShape& shape);

struct Search {
  br::Tensor x, y;
  std::int64_t k = 1;
  br::KnnOptions options = {};

  // The right answer for these queries.
  br::Knn by_reference(const Sizes& rows) const;
};

// With the case's data, metric and batch ids.
Search make_search(const Case& c, const SearchShape& shape, br::Device device);

// Returns the indices, and then the distances if it has any.
using SearchCall = std::function<br::Tensors(bool direct)>;

// Times `call`. Some rows of its answer are checked by the reference, and on a GPU or with --direct all of
// them by the direct kernel.
Fixture search_fixture(const Case& c, const SearchShape& shape, const Search& search, const SearchCall& call,
                       Machine& machine);

}  // namespace bench
