#include <backreel/elementwise.h>
#include <backreel/nearest.h>
#include <backreel/reference.h>

#include <iterator>
#include <set>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"
#include "bench/harness/floors.h"
#include "bench/ops/nearest_clouds.h"

namespace bench {
namespace {

struct NearestShape {
  explicit NearestShape(const Sizes& shape)
      : queries(shape[0]), points(shape[1]), features(shape[2]), groups(shape[3]) {}
  std::int64_t queries, points, features, groups;
};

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

// Of every query with every point of its group.
double multiply_adds(const NearestShape& shape) {
  double pairs = 0;
  for (std::int64_t group = 0; group < shape.groups; ++group) {
    pairs += static_cast<double>(rows_in_group(shape.queries, shape.groups, group) *
                                 rows_in_group(shape.points, shape.groups, group));
  }
  return pairs * static_cast<double>(shape.features);
}

// A GEMM with as many multiply-adds, and M, N and K about equal. x @ y^T would be no floor: it writes all
// pairs, which a search does not. It is bf16 on a GPU, since an exact search may filter on tensor cores.
Call dense_floor(const NearestShape& shape, Machine& machine) {
  return cube_floor(multiply_adds(shape), machine.device().is_cuda() ? br::bf16 : br::f32, machine);
}

// The reference holds y twice in f64, so many points are first cut down to the winners of each chunk.
Sizes shortlist(const br::Tensor& queries, const br::Tensor& y) {
  constexpr std::int64_t kChunkRows = 1024;
  std::set<std::int64_t> winners;
  for (std::int64_t first = 0; first < y.size(0); first += kChunkRows) {
    const br::Tensor rows = first + br::reference::nearest(queries, y.slice(0, first, first + kChunkRows));
    for (const std::int64_t row : rows.to_vector<std::int64_t>()) winners.insert(row);
  }
  return {winners.begin(), winners.end()};
}

struct Search {
  br::Tensor x, y, batch_x, batch_y;
  bool with_distances;

  // The indices, and then the distances if they are wanted.
  br::Tensors run(const br::NearestOptions& options) const {
    if (!with_distances) return {br::nearest(x, y, batch_x, batch_y, options)};
    const br::Nearest found = br::nearest_with_distances(x, y, batch_x, batch_y, options);
    return {found.indices, found.squared_distances};
  }

  br::Nearest by_reference(const Sizes& rows) const {
    const br::Tensor queries = pick(x, 0, rows).to(br::Device::cpu());
    if (batch_y.defined()) {
      return br::reference::nearest_with_distances(queries, y, pick(batch_x, 0, rows), batch_y);
    }
    const Sizes candidates = shortlist(queries, y);
    const br::Nearest found = br::reference::nearest_with_distances(queries, pick(y, 0, candidates));
    return {found.squared_distances, br::index_select(br::tensor(candidates), 0, found.indices)};
  }

  // The answer is that of the default call, and then perhaps that of the direct kernel.
  void check(const br::Tensors& answer) const {
    constexpr br::Tolerance kExact{.rtol = 0, .atol = 0, .equal_nan = true};
    const Sizes rows = sample_positions(x.size(0));
    const br::Nearest expected = by_reference(rows);
    require_close("the neighbours", pick(answer[0], 0, rows), expected.indices);
    if (with_distances) {
      require_close("the distances", pick(answer[1], 0, rows), expected.squared_distances, kExact);
    }
    const std::size_t per_call = with_distances ? 2 : 1;
    for (std::size_t i = per_call; i < answer.size(); ++i) {
      require_all_close("the comparison with the direct kernel", answer[i - per_call], answer[i], kExact);
    }
  }
};

Fixture set_up(const Case& c, Machine& machine) {
  const NearestShape shape(c.shape);
  const br::Options data{.dtype = c.dtype, .device = machine.device()};
  const Clouds in = make_variant(c.variant, {.x = br::randn({shape.queries, shape.features}, data),
                                             .y = br::randn({shape.points, shape.features}, data)});
  const Search search{.x = in.x,
                      .y = in.y,
                      .batch_x = batch_ids(shape.queries, shape.groups, machine.device()),
                      .batch_y = batch_ids(shape.points, shape.groups, machine.device()),
                      .with_distances = c.has("distances")};

  const bool also_direct = c.has("direct");
  std::vector<Call> passes{{"forward", [search] { search.run({}); }}};
  if (also_direct) passes.push_back({"direct", [search] { search.run({.direct = true}); }});
  const auto answer = [search, also_direct] {
    br::Tensors all = search.run({});
    if (also_direct) std::ranges::copy(search.run({.direct = true}), std::back_inserter(all));
    return all;
  };
  return {
      .answer = answer,
      .check = [search](const br::Tensors& given) { search.check(given); },
      .passes = passes,
      .floors = {dense_floor(shape, machine), {"read", [in, &machine] { machine.read_write({in.x, in.y}); }}},
      .work = {2 * multiply_adds(shape), Work::Unit::flop}};
}

std::string why_invalid(const Case& c) {
  const NearestShape shape(c.shape);
  return shape.groups > std::min(shape.queries, shape.points) ? "every group needs a query and a point" : "";
}

// Queries, points and groups; the features are left at 0.
std::vector<Sizes> grid_shapes() {
  const std::vector<Sizes> counts{{256, 128},   {1024, 512},  {4096, 2048},   {8192, 4096},
                                  {8192, 8192}, {8201, 4103}, {32000, 32000}, {255, 127},
                                  {256, 5},     {1024, 5},    {4096, 5},      {255, 5}};
  std::vector<Sizes> shapes;
  for (const Sizes& rows : counts) {
    for (std::int64_t groups = 1; groups <= std::min<std::int64_t>(rows[1], 32); groups *= 2) {
      shapes.push_back({rows[0], rows[1], 0, groups});
    }
  }
  return shapes;
}

std::vector<Workload> workloads() {
  using enum Workload::SizedFor;
  std::vector<Workload> all;
  const auto add = [&all](Workload workload, const Sizes& feature_counts = {8, 64, 200}) {
    for (const std::int64_t features : feature_counts) {
      workload.shape[2] = features;
      all.push_back(workload);
    }
  };
  add({"large", {32000, 32000, 0, 1}, gpu, usual_cloud_variants()});
  add({"large-grouped", {32000, 32000, 0, 32}});
  add({"medium", {8201, 4103, 0, 1}});
  add({"medium-grouped", {8192, 8192, 0, 8}});
  add({"small", {1024, 512, 0, 1}});
  add({"few-points", {4096, 5, 0, 1}});
  add({"between", {32000, 32000, 0, 1}}, {24, 128});
  add({"beyond", {32000, 32000, 0, 1}}, {3, 768});
  add({"many-queries", {1'000'000, 1024, 0, 1}}, {3, 64, 768});
  add({"few-queries", {16, 1'000'000, 0, 1}}, {3, 64, 768});
  add({"cpu-medium", {8201, 4103, 0, 1}, cpu});
  add({"tiny-groups", {32000, 32000, 0, 8000}, on_request, {}, {}, {"direct"}});
  add({"hard", {32000, 32000, 0, 1}, on_request, hard_cloud_variants(), {}, {"direct"}});
  for (const Sizes& shape : grid_shapes()) add({"grid", shape, on_request, {}, {}, {"direct"}});
  return all;
}

}  // namespace

Benchmark nearest_benchmark() {
  Names variants = usual_cloud_variants();
  std::ranges::copy(hard_cloud_variants(), std::back_inserter(variants));
  return {.name = "nearest",
          .summary = "The exact nearest neighbour",
          .axes = {"queries", "points", "features", "groups"},
          .variants = variants,
          .default_variants = {"normal"},
          .default_gpu_dtypes = {br::f32},
          .switches = {{"direct", "Also time the direct kernel, which must give the same answers"},
                       {"distances", "Return the squared distances too"}},
          .workloads = workloads(),
          .set_up = set_up,
          .why_invalid = why_invalid};
}

}  // namespace bench
