#include "bench/harness/all_benchmarks.h"
#include "bench/ops/nearest_clouds.h"
#include "bench/ops/search.h"

namespace bench {
namespace {

SearchShape shape_of(const Case& c) { return {c.shape[0], c.shape[1], c.shape[2], 1, c.shape[3]}; }

Fixture set_up(const Case& c, Machine& machine) {
  const Search search = make_search(c, shape_of(c), machine.device());
  const auto call = [search, index = br::KnnIndex(search.y, search.options.metric)](bool direct) {
    const br::Knn found =
        direct ? br::knn(search.x, search.y, search.k, {.metric = search.options.metric, .direct = true})
               : index.search(search.x, search.k);
    return br::Tensors{found.indices, found.distances};
  };
  Fixture fixture = search_fixture(c, shape_of(c), search, call, machine);
  const br::Tensor narrow = search.y.to(br::bf16);
  fixture.floors.back().run = [narrow, &machine] { machine.read_write({narrow}); };
  return fixture;
}

}  // namespace

Benchmark knn_index_benchmark() {
  using enum Workload::SizedFor;
  return {.name = "knn_index",
          .summary = "A search of a KnnIndex, whose points are prepared beforehand",
          .axes = {"queries", "points", "features", "k"},
          .variants = all_cloud_variants(),
          .default_variants = {"normal"},
          .default_gpu_dtypes = {br::f32},
          .switches = metric_switches(),
          .workloads = {{"million", {1, 1'000'000, 128, 10}},
                        {"million", {16, 1'000'000, 128, 10}},
                        {"million", {256, 1'000'000, 128, 10}},
                        {"odd", {3, 500'009, 131, 13}},
                        {"cpu-base", {1, 200'000, 128, 10}, cpu},
                        {"cpu-base", {16, 200'000, 128, 10}, cpu}},
          .set_up = set_up,
          .why_invalid = [](const Case& c) { return why_invalid_search(c, shape_of(c)); }};
}

}  // namespace bench
