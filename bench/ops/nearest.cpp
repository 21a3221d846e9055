#include <backreel/nearest.h>

#include "bench/harness/all_benchmarks.h"
#include "bench/ops/nearest_clouds.h"
#include "bench/ops/search.h"

namespace bench {
namespace {

SearchShape shape_of(const Case& c) { return {c.shape[0], c.shape[1], c.shape[2], c.shape[3]}; }

Fixture set_up(const Case& c, Machine& machine) {
  const Search search = make_search(c, shape_of(c), machine.device());
  const auto call = [search, with_distances = c.has("distances")](bool direct) -> br::Tensors {
    const br::KnnOptions& ids = search.options;
    if (!with_distances) return {br::nearest(search.x, search.y, ids.batch_x, ids.batch_y, {direct})};
    const br::Nearest found =
        br::nearest_with_distances(search.x, search.y, ids.batch_x, ids.batch_y, {direct});
    return {found.indices, found.squared_distances};
  };
  return search_fixture(c, shape_of(c), search, call, machine);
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
  add({"variants", {32000, 32000, 0, 1}, on_request, all_cloud_variants()}, {8, 64, 200, 768});
  for (const Sizes& shape : grid_shapes()) add({"grid", shape, on_request, {}, {}, {"direct"}});
  return all;
}

}  // namespace

Benchmark nearest_benchmark() {
  return {.name = "nearest",
          .summary = "The exact nearest neighbour",
          .axes = {"queries", "points", "features", "groups"},
          .variants = all_cloud_variants(),
          .default_variants = {"normal"},
          .default_gpu_dtypes = {br::f32},
          .switches = {direct_switch(), {"distances", "Return the squared distances too"}},
          .workloads = workloads(),
          .set_up = set_up,
          .why_invalid = [](const Case& c) { return why_invalid_search(c, shape_of(c)); },
          .shape_from_table = [](const Sizes& table) { return Sizes{table[0], table[0], table[1], 1}; }};
}

}  // namespace bench
