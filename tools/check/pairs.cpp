#include "tools/check/pairs.h"

#include <backreel/elementwise.h>
#include <backreel/indexing.h>
#include <backreel/reductions.h>
#include <backreel/reference.h>

#include <algorithm>
#include <limits>

namespace checker {
namespace {

using Integers = std::vector<std::int64_t>;

constexpr std::size_t kChunkPairs = 4096;

Tensor norms_of(const Tensor& rows) { return br::sqrt(br::sum(br::square(rows), 1, true)); }

// Zero for a zero vector.
Tensor inverse_norms_of(const Tensor& rows) {
  const Tensor norms = norms_of(rows);
  return br::where(norms == 0, 0.0, 1 / norms);
}

// In place, since `sums` may be far larger than `rows`.
void add_rows(const Tensor& sums, const Tensor& destinations, const Tensor& rows) {
  const std::int64_t width = rows.size(1);
  const auto targets = destinations.to_vector<std::int64_t>();
  const auto values = rows.to_vector<double>();
  auto* first = sums.data<double>();
  for (size_t i = 0; i < values.size(); ++i) first[(targets[i / width] * width) + (i % width)] += values[i];
}

Pairs::Scaled empty_sums(const br::Shape& shape) {
  return {br::zeros(shape, {.dtype = br::f64}), br::zeros(shape, {.dtype = br::f64})};
}

}  // namespace

Pairs::Pairs(Tensor x, Tensor y, const Tensor& chosen, br::Metric metric)
    : x_(std::move(x)), y_(std::move(y)), chosen_(chosen.to(br::i64)), metric_(metric) {}

void Pairs::for_each_chunk(const std::function<void(const Chunk&)>& visit) const {
  const Integers chosen = chosen_.to_vector<std::int64_t>();
  const std::int64_t k = chosen_.dim() == 1 ? 1 : chosen_.size(1);
  const auto rows_of = [](const Tensor& all, const Tensor& rows) {
    return br::index_select(all.dim() == 1 ? all.unsqueeze(1) : all, 0, rows).to(br::f64);
  };
  for (std::int64_t at = 0; at < std::ssize(chosen);) {
    Integers positions;
    Integers queries;
    Integers points;
    for (; at < std::ssize(chosen) && positions.size() < kChunkPairs; ++at) {
      if (chosen[at] < 0) continue;
      positions.push_back(at);
      queries.push_back(at / k);
      points.push_back(chosen[at]);
    }
    const Tensor ids = br::arange(std::ssize(positions));
    visit({.positions = br::tensor(positions),
           .queries = br::tensor(queries),
           .points = br::tensor(points),
           .x = rows_of(x_, br::tensor(queries)),
           .y = rows_of(y_, br::tensor(points)),
           .options = {.batch_x = ids, .batch_y = ids, .metric = metric_}});
  }
}

Pairs::Scaled Pairs::distances() const {
  const Scaled all = empty_sums(chosen_.shape());
  for_each_chunk([&](const Chunk& chunk) {
    const Tensor values = br::reference::knn(chunk.x, chunk.y, 1, chunk.options).distances;
    Tensor scale = metric_ == br::Metric::euclidean ? values : norms_of(chunk.x * chunk.y);
    if (metric_ == br::Metric::cosine) {
      // A rounded norm moves every term the same way.
      scale = (scale * inverse_norms_of(chunk.x) * inverse_norms_of(chunk.y)) + (br::abs(1 - values) / 2);
    }
    add_rows(all.values, chunk.positions, values);
    add_rows(all.scale, chunk.positions, scale);
  });
  return {br::where(chosen_ < 0, std::numeric_limits<double>::infinity(), all.values), all.scale};
}

std::pair<Pairs::Scaled, Pairs::Scaled> Pairs::gradients(const Tensor& ddistances) const {
  kChecks.that(ddistances.shape() == chosen_.shape(), "ddistances must be ", chosen_.shape(), ", but is ",
               about(ddistances));
  const Scaled dx = empty_sums(x_.shape());
  const Scaled dy = empty_sums(y_.shape());
  const Tensor column = ddistances.to(br::f64).reshape({ddistances.numel(), 1});
  for_each_chunk([&](const Chunk& chunk) {
    const Tensor weights = br::index_select(column, 0, chunk.positions);
    const auto add = [&](const Scaled& sums, const Tensor& owners, const Tensor& terms, const Tensor& other) {
      add_rows(sums.values, owners, terms);
      add_rows(sums.scale, owners, br::square(terms));
      if (metric_ != br::Metric::cosine) return;
      // A cosine's gradient is itself a difference, whose parts cancel for parallel vectors.
      add_rows(sums.scale, owners,
               br::square(weights * other * inverse_norms_of(chunk.x) * inverse_norms_of(chunk.y)));
    };
    const auto terms = br::reference::knn_backward(weights, chunk.x, chunk.y, 1, chunk.options);
    add(dx, chunk.queries, terms.dx, chunk.y);
    add(dy, chunk.points, terms.dy, chunk.x);
  });
  return {{dx.values, br::sqrt(dx.scale)}, {dy.values, br::sqrt(dy.scale)}};
}

}  // namespace checker
