#include <backreel/elementwise.h>
#include <backreel/reductions.h>
#include <backreel/reference.h>

#include <iterator>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"
#include "bench/ops/layer.h"
#include "bench/ops/nearest_clouds.h"
#include "bench/ops/search.h"

namespace bench {
namespace {

constexpr std::int64_t kTableNeighbours = 10;

SearchShape shape_of(const Case& c) { return {c.shape[0], c.shape[1], c.shape[2], c.shape[3], c.shape[4]}; }

// The gradient of one row of x or of y, from the pairs that it is in. To the reference each pair is a batch.
br::Tensor gradient_of_row(const Search& search, const br::Tensor& ddistances, const Sizes& indices,
                           bool is_query, std::int64_t row) {
  Sizes pairs;
  Sizes queries;
  Sizes points;
  for (std::int64_t pair = 0; pair < std::ssize(indices); ++pair) {
    if (indices[pair] < 0 || (is_query ? pair / search.k : indices[pair]) != row) continue;
    pairs.push_back(pair);
    queries.push_back(pair / search.k);
    points.push_back(indices[pair]);
  }
  const br::Tensor ids = br::arange(std::ssize(pairs));
  const auto [dx, dy] = br::reference::knn_backward(
      pick(ddistances.reshape({-1, 1}), 0, pairs), pick(search.x, 0, queries), pick(search.y, 0, points), 1,
      {.batch_x = ids, .batch_y = ids, .metric = search.options.metric});
  // Between parallel vectors a cosine's gradient is zero, and the reference's is its own rounding.
  const br::Tensor sum = br::sum(is_query ? dx : dy, 0, true);
  return br::where(br::abs(sum) < 1e-15, 0.0, sum);
}

void check_gradient(const Search& search, const br::Tensor& ddistances, const br::Tensor& found,
                    bool is_query, const br::Tensor& gradient) {
  const Sizes indices = found.to_vector<std::int64_t>();
  // Most points may be nobody's neighbour, so the sample has one that is.
  const Sizes rows =
      sample_positions(gradient.size(0), {is_query ? 0 : std::max<std::int64_t>(indices[0], 0)});
  br::Tensors expected;
  for (const std::int64_t row : rows) {
    expected.push_back(gradient_of_row(search, ddistances, indices, is_query, row));
  }
  require_near(is_query ? "a sample of dx" : "a sample of dy", pick(gradient, 0, rows), br::cat(expected, 0));
}

// The answer gains the gradients of x and y.
void add_gradients(Fixture& fixture, const Search& search, const Layer& layer) {
  fixture.answer = [forward = fixture.answer, layer] {
    br::Tensors all = forward();
    const br::Tensors with_gradients = layer();
    all.insert(all.end(), with_gradients.begin() + 1, with_gradients.end());
    return all;
  };
  fixture.check = [forward = fixture.check, search, ddistances = layer.dy](const br::Tensors& answer) {
    forward({answer.begin(), answer.end() - 2});
    check_gradient(search, ddistances, answer[0], true, answer[answer.size() - 2]);
    check_gradient(search, ddistances, answer[0], false, answer.back());
  };
  fixture.passes.push_back(layer.as_pass());
}

Fixture set_up(const Case& c, Machine& machine) {
  const SearchShape shape = shape_of(c);
  const Search search = make_search(c, shape, machine.device());
  const auto call = [search](bool direct) {
    br::KnnOptions options = search.options;
    options.direct = direct;
    const br::Knn found = br::knn(search.x, search.y, search.k, options);
    return br::Tensors{found.indices, found.distances};
  };
  Fixture fixture = search_fixture(c, shape, search, call, machine);
  const auto distances = [search](const br::Tensors& in) {
    return br::knn(in[0], in[1], search.k, search.options).distances;
  };
  fixture.passes[0] = Layer{distances, {search.x, search.y}, {}}.as_pass();
  if (c.has("backward")) {
    const br::Tensor ddistances = br::randn({shape.queries, shape.k}, {.device = machine.device()});
    add_gradients(fixture, search, {distances, {search.x, search.y}, ddistances});
  }
  return fixture;
}

std::string why_invalid(const Case& c) {
  if (c.has("backward") && std::ranges::count(hard_cloud_variants(), c.variant) > 0) {
    return "--backward is checked only on data without extreme values";
  }
  return why_invalid_search(c, shape_of(c));
}

std::vector<Workload> workloads() {
  using enum Workload::SizedFor;
  const Sizes base{8192, 65536, 128, 1, 16};
  const Names graph{"self", "exclude-self"};
  return {{"base", base, gpu, usual_cloud_variants()},
          {"million", {10000, 1'000'000, 128, 1, 10}},
          {"wide", {8192, 50257, 768, 1, 10}},
          {"k100", {8192, 65536, 128, 1, 100}},
          {"cloud", {131072, 131072, 3, 1, 16}},
          {"odd", {8201, 50021, 131, 1, 13}},
          {"batched", {32768, 32768, 3, 32, 20}, gpu, {}, {}, graph},
          {"batched", {32768, 32768, 64, 32, 20}, gpu, {}, {}, graph},
          {"k1000", {8192, 65536, 128, 1, 1000}},
          {"metrics", base, gpu, {}, {}, {"inner-product"}},
          {"metrics", base, gpu, {}, {}, {"cosine"}},
          {"gradient", base, gpu, {"normal", "zero-rows"}, {}, {"backward"}},
          {"cpu-base", {8201, 50000, 128, 1, 10}, cpu},
          {"hard", base, on_request, hard_cloud_variants()}};
}

}  // namespace

Benchmark knn_benchmark() {
  std::vector<Switch> switches{{"self", "The queries are the points"},
                               {"exclude-self", "Query i never gets row i"},
                               {"backward", "Also time forward and backward"},
                               direct_switch()};
  std::ranges::copy(metric_switches(), std::back_inserter(switches));
  return {.name = "knn",
          .summary = "The exact k nearest neighbours",
          .axes = {"queries", "points", "features", "groups", "k"},
          .variants = all_cloud_variants(),
          .default_variants = {"normal"},
          .default_gpu_dtypes = {br::f32},
          .switches = switches,
          .workloads = workloads(),
          .set_up = set_up,
          .why_invalid = why_invalid,
          .shape_from_table = [](const Sizes& table) {
            return Sizes{table[0], table[0], table[1], 1, kTableNeighbours};
          }};
}

}  // namespace bench
