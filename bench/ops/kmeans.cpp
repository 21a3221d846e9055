#include <backreel/elementwise.h>
#include <backreel/kmeans.h>
#include <backreel/nearest.h>
#include <backreel/reductions.h>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"
#include "bench/harness/format.h"
#include "bench/ops/layer.h"
#include "bench/ops/nearest_clouds.h"
#include "bench/ops/search.h"

namespace bench {
namespace {

constexpr std::int64_t kMaxSteps = 20;

// The points are the queries of a search among the centres.
SearchShape shape_of(const Case& c) { return {c.shape[0], c.shape[1], c.shape[2]}; }

br::Tensors as_tensors(const br::KMeans& found) { return {found.centres, found.assignments, found.inertia}; }

void check_assignments(const br::Tensor& x, const br::Tensors& answer) {
  const Sizes rows = sample_positions(x.size(0));
  require_close("the assignments", pick(answer[1], 0, rows),
                Search{x, answer[0]}.by_reference(rows).indices.squeeze(1));
  const br::Tensor distances = br::nearest_with_distances(x, answer[0]).squared_distances;
  require_all_close("the inertia", answer[2], br::sum(distances.to(br::f64)), {.rtol = 1e-5, .atol = 0});
}

// `before` holds the assignments that the last step started from.
void check_means(const br::Tensor& x, const Sizes& before, const br::Tensor& centres) {
  Sizes filled;
  br::Tensors means;
  for (const std::int64_t cluster : sample_positions(centres.size(0), {before[0]})) {
    Sizes members;
    for (std::int64_t row = 0; row < std::ssize(before); ++row) {
      if (before[row] == cluster) members.push_back(row);
    }
    if (members.empty()) continue;
    filled.push_back(cluster);
    means.push_back(br::mean(pick(x, 0, members).to(br::f64), 0, true));
  }
  require_near("a sample of the centres", pick(centres, 0, filled), br::cat(means, 0));
}

Fixture steps_fixture(const br::Tensor& x, const SearchShape& shape) {
  const auto run = [x, start = x.slice(0, 0, shape.points)](std::int64_t steps) {
    return br::kmeans(x, start.size(0), {.max_iterations = steps, .centres = start});
  };
  // A run that converged would count steps that it never took.
  std::int64_t steps = kMaxSteps;
  const br::Tensor centres = run(steps).centres;
  while (steps > 1 && br::sum(run(steps - 1).centres != centres).item<std::int64_t>() == 0) --steps;

  const auto answer = [run, steps] { return as_tensors(run(steps)); };
  const auto check = [x, run, steps](const br::Tensors& given) {
    check_means(x, run(steps - 1).assignments.to_vector<std::int64_t>(), given[0]);
    check_assignments(x, given);
  };
  // The centres that are returned need an assignment too.
  const std::int64_t searches = steps + 1;
  const auto search = [x, centres, searches] {
    for (std::int64_t i = 0; i < searches; ++i) br::nearest(x, centres);
  };
  return {.answer = answer,
          .check = check,
          .passes = {{"steps", answer}},
          .floors = {{"nearest", search}},
          .work = {2 * shape.multiply_adds() * static_cast<double>(searches), Work::Unit::flop},
          .note = text("steps: ", steps, ", searches: ", searches)};
}

Fixture seeding_fixture(const br::Tensor& x, std::int64_t clusters, Machine& machine) {
  const auto answer = [x, clusters] { return as_tensors(br::kmeans(x, clusters, {.max_iterations = 0})); };
  const auto check = [x, clusters](const br::Tensors& given) {
    const br::Tensor distances = Search{given[0], x}.by_reference(sample_positions(clusters)).distances;
    require_close("the centres' distances from the points", distances, br::zeros_like(distances));
    check_assignments(x, given);
  };
  const auto read = [x, clusters, &machine] {
    for (std::int64_t i = 0; i < clusters; ++i) machine.read_write({x});
  };
  return {
      .answer = answer,
      .check = check,
      .passes = {{"k-means++", answer}},
      .floors = {{"read", read}},
      .work = {static_cast<double>(bytes_of(x).size()) * static_cast<double>(clusters), Work::Unit::byte}};
}

Fixture set_up(const Case& c, Machine& machine) {
  const SearchShape shape = shape_of(c);
  const br::Tensor x = make_search(c, {1, shape.queries, shape.features}, machine.device()).y;
  return c.has("seeding") ? seeding_fixture(x, shape.points, machine) : steps_fixture(x, shape);
}

std::string why_invalid(const Case& c) {
  return c.shape[1] > c.shape[0] ? "the clusters must not outnumber the points" : "";
}

}  // namespace

Benchmark kmeans_benchmark() {
  using enum Workload::SizedFor;
  const Names seeding{"seeding"};
  return {.name = "kmeans",
          .summary = "Lloyd's steps from given centres, or k-means++",
          .axes = {"points", "clusters", "features"},
          .variants = usual_cloud_variants(),
          .default_variants = {"normal"},
          .default_gpu_dtypes = {br::f32},
          .switches = {{"seeding", "Time k-means++ and one assignment, with no step"}},
          .workloads = {{"large", {1'000'000, 1024, 64}, gpu, {"normal", "clusters"}},
                        {"wide", {262144, 4096, 768}},
                        {"few-clusters", {1'000'000, 16, 3}},
                        {"odd", {100'003, 1001, 131}},
                        {"seeding", {1'000'000, 256, 64}, gpu, {}, {}, seeding},
                        {"cpu-medium", {20000, 256, 64}, cpu},
                        {"cpu-seeding", {20000, 256, 64}, cpu, {}, {}, seeding}},
          .set_up = set_up,
          .why_invalid = why_invalid};
}

}  // namespace bench
