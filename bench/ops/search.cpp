#include "bench/ops/search.h"

#include <backreel/reference.h>

#include <iterator>
#include <set>

#include "bench/harness/checking.h"
#include "bench/harness/draws.h"
#include "bench/harness/floors.h"
#include "bench/harness/table_file.h"
#include "bench/ops/nearest_clouds.h"

namespace bench {
namespace {

// Rows are split evenly, with the remainder to the first groups.
std::int64_t rows_in_group(std::int64_t rows, std::int64_t groups, std::int64_t group) {
  return (rows / groups) + (group < rows % groups ? 1 : 0);
}

br::Tensor batch_ids(std::int64_t rows, std::int64_t groups, br::Device device) {
  if (groups == 1) return {};
  Sizes ids;
  for (std::int64_t group = 0; group < groups; ++group) {
    ids.insert(ids.end(), rows_in_group(rows, groups, group), group);
  }
  return br::tensor(ids, {.device = device});
}

Clouds clouds_of(const Case& c, const SearchShape& shape, br::Device device) {
  if (c.variant == kTableVariant) {
    const br::Tensor table = TableFile(c.table).load(device).to(c.dtype);
    return {table, table};
  }
  const br::Options data{.dtype = c.dtype, .device = device};
  const Clouds clouds = make_variant(c.variant, {.x = br::randn({shape.queries, shape.features}, data),
                                                 .y = br::randn({shape.points, shape.features}, data)});
  return c.has("self") || !c.table.empty() ? Clouds{clouds.y, clouds.y} : clouds;
}

br::Metric metric_of(const Case& c) {
  if (c.has("cosine")) return br::Metric::cosine;
  return c.has("inner-product") ? br::Metric::inner_product : br::Metric::euclidean;
}

// From k + 1 neighbours for each of these queries, the first k that are not the query.
br::Knn without_self(const br::Knn& found, const Sizes& rows, std::int64_t k) {
  const Sizes indices = found.indices.to_vector<std::int64_t>();
  Sizes kept;
  for (std::int64_t query = 0; query < std::ssize(rows); ++query) {
    for (std::int64_t at = query * (k + 1); std::ssize(kept) < (query + 1) * k; ++at) {
      if (indices[at] != rows[query]) kept.push_back(at);
    }
  }
  const auto keep = [&](const br::Tensor& all) { return pick(all.reshape({-1}), 0, kept).reshape({-1, k}); };
  return {.distances = keep(found.distances), .indices = keep(found.indices)};
}

void check(const Search& search, const br::Tensors& answer, bool has_direct) {
  constexpr br::Tolerance kExact{.rtol = 0, .atol = 0, .equal_nan = true};
  const Sizes rows = sample_positions(search.x.size(0));
  const br::Knn expected = search.by_reference(rows);
  const auto sample = [&](const br::Tensor& all) { return pick(all, 0, rows).reshape({-1, search.k}); };
  const std::size_t per_call = answer.size() / (has_direct ? 2 : 1);
  require_close("the neighbours", sample(answer[0]), expected.indices);
  if (per_call == 2) require_close("the distances", sample(answer[1]), expected.distances, kExact);
  for (std::size_t i = per_call; i < answer.size(); ++i) {
    require_all_close("the comparison with the direct kernel", answer[i - per_call], answer[i], kExact);
  }
}

}  // namespace

double SearchShape::multiply_adds() const {
  double pairs = 0;
  for (std::int64_t group = 0; group < groups; ++group) {
    pairs +=
        static_cast<double>(rows_in_group(queries, groups, group) * rows_in_group(points, groups, group));
  }
  return pairs * static_cast<double>(features);
}

Switch direct_switch() { return {"direct", "Also time the direct kernel, which must give the same answers"}; }

std::vector<Switch> metric_switches() {
  return {{"inner-product", "Search by inner product"}, {"cosine", "Search by cosine"}};
}

std::string why_invalid_search(const Case& c, const SearchShape& shape) {
  if (shape.groups > std::min(shape.queries, shape.points)) return "every group needs a query and a point";
  if (c.has("inner-product") && c.has("cosine")) return "there must be one metric";
  return c.has("self") && shape.queries != shape.points ? "--self needs as many queries as points" : "";
}

// The reference holds y twice in f64, so it gets a chunk at a time, with the winners so far.
br::Knn Search::by_reference(const Sizes& rows) const {
  constexpr std::int64_t kChunkRows = 2048;
  const auto on_host = [&](const br::Tensor& all) {
    return all.defined() ? pick(all, 0, rows).to(br::Device::cpu()) : all;
  };
  const br::Tensor queries = on_host(x);
  br::KnnOptions own{.batch_x = on_host(options.batch_x), .metric = options.metric};
  br::Knn found;
  std::set<std::int64_t> winners;
  for (std::int64_t row = 0; row < y.size(0);) {
    Sizes candidates(winners.lower_bound(0), winners.end());
    for (const std::int64_t end = std::min(row + kChunkRows, y.size(0)); row < end; ++row) {
      candidates.push_back(row);
    }
    own.batch_y = pick(options.batch_y, 0, candidates);
    found = br::reference::knn(queries, pick(y, 0, candidates), k + (options.exclude_self ? 1 : 0), own);
    Sizes indices = found.indices.to_vector<std::int64_t>();
    for (std::int64_t& index : indices) index = index < 0 ? index : candidates[index];
    found.indices = br::tensor(indices, found.indices.shape());
    winners = {indices.begin(), indices.end()};
  }
  return options.exclude_self ? without_self(found, rows, k) : found;
}

Search make_search(const Case& c, const SearchShape& shape, br::Device device) {
  const auto [x, y] = clouds_of(c, shape, device);
  return {.x = x,
          .y = y,
          .k = shape.k,
          .options = {.batch_x = batch_ids(shape.queries, shape.groups, device),
                      .batch_y = batch_ids(shape.points, shape.groups, device),
                      .metric = metric_of(c),
                      .exclude_self = c.has("exclude-self")}};
}

Fixture search_fixture(const Case& c, const SearchShape& shape, const Search& search, const SearchCall& call,
                       Machine& machine) {
  const bool is_cuda = machine.device().is_cuda();
  const bool has_direct = is_cuda || c.has("direct");
  std::vector<Call> passes{{"forward", [call] { call(false); }}};
  if (c.has("direct")) passes.push_back({"direct", [call] { call(true); }});
  const auto answer = [call, has_direct] {
    br::Tensors all = call(false);
    if (has_direct) std::ranges::copy(call(true), std::back_inserter(all));
    return all;
  };
  // x @ y^T would be no floor: it writes all pairs, which a search does not. The GEMM is bf16 on a GPU, since
  // an exact search may filter on tensor cores.
  return {.answer = answer,
          .check = [search, has_direct](const br::Tensors& given) { check(search, given, has_direct); },
          .passes = passes,
          .floors = {cube_floor(shape.multiply_adds(), is_cuda ? br::bf16 : br::f32, machine),
                     {"read", [search, &machine] { machine.read_write({search.x, search.y}); }}},
          .work = {2 * shape.multiply_adds(), Work::Unit::flop}};
}

}  // namespace bench
