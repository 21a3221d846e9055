#include <backreel/elementwise.h>
#include <backreel/nearest.h>
#include <backreel/reference.h>

#include "all_benchmarks.h"
#include "checking.h"
#include "draws.h"

namespace bench {
namespace {

struct NearestShape {
  explicit NearestShape(const Sizes& shape)
      : queries(shape[0]), points(shape[1]), features(shape[2]), groups(shape[3]) {}
  std::int64_t queries, points, features, groups;
};

// Rows are dealt evenly, with the remainder to the first groups.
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

struct Clouds {
  br::Tensor x, y;
};

Clouds make_clouds(const Case& c, br::Device device) {
  const NearestShape shape(c.shape);
  const br::Options data{.dtype = c.dtype, .device = device};
  const br::Tensor x = br::randn({shape.queries, shape.features}, data);
  const br::Tensor y = br::randn({shape.points, shape.features}, data);
  if (c.variant == "offset") return {x + 1000, y + 1000};
  if (c.variant == "clusters") {
    const br::Tensor centres = br::randn({100, shape.features}, data);
    const auto around_centres = [&](const br::Tensor& noise) {
      return pick(centres, 0, draw_below(centres.size(0), noise.size(0))) + (0.05 * noise);
    };
    return {around_centres(x), around_centres(y)};
  }
  if (c.variant == "outlier") y.select(0, 0).fill_(1e4);
  return {x, y};
}

// As many multiply-adds, at the device's best. The product of x and y themselves would be no floor: it has
// to write a matrix of all pairs, which a search does not. So this one is near a cube, and on a GPU it is in
// bf16, since an exact search may narrow its candidates on tensor cores.
Call dense_floor(const NearestShape& shape, Machine& machine) {
  constexpr std::int64_t kAlignment = 16;
  const auto aligned = [](double size) {
    return std::max<std::int64_t>(std::llround(size / kAlignment), 1) * kAlignment;
  };
  const double work = multiply_adds(shape);
  const std::int64_t side = aligned(std::cbrt(work));
  const std::int64_t depth = aligned(work / static_cast<double>(side * side));
  const br::DType dtype = machine.device().is_cuda() ? br::bf16 : br::f32;
  const br::Options data{.dtype = dtype, .device = machine.device()};
  const Product product{br::randn({side, depth}, data), br::randn({depth, side}, data), dtype};
  return {"dense", [product, &machine] { machine.multiply(product); }};
}

Trial set_up(const Case& c, Machine& machine) {
  const NearestShape shape(c.shape);
  const Clouds in = make_clouds(c, machine.device());
  const br::Tensor batch_x = batch_ids(shape.queries, shape.groups, machine.device());
  const br::Tensor batch_y = batch_ids(shape.points, shape.groups, machine.device());

  const auto search = [=] { return br::Tensors{br::nearest(in.x, in.y, batch_x, batch_y)}; };
  const auto check = [=](const br::Tensors& answer) {
    const Sizes queries = sample_positions(shape.queries);
    require_close("the neighbours", pick(answer[0], 0, queries),
                  br::reference::nearest(pick(in.x, 0, queries), in.y, pick(batch_x, 0, queries), batch_y));
  };
  return {.answer = search,
          .check = check,
          .passes = {{"forward", search}},
          .floors = {dense_floor(shape, machine), {"read", [in, &machine] { machine.stream({in.x, in.y}); }}},
          .work = {2 * multiply_adds(shape), Work::Unit::flop}};
}

std::string objection(const Case& c) {
  const NearestShape shape(c.shape);
  return shape.groups > std::min(shape.queries, shape.points) ? "every group needs a query and a point" : "";
}

std::vector<Workload> workloads(const Names& variants) {
  using enum Workload::SizedFor;
  std::vector<Workload> all;
  const auto add = [&all](Workload workload) {
    for (const std::int64_t features : {8, 64, 200}) {
      workload.shape[2] = features;
      all.push_back(workload);
    }
  };
  add({"large", {32000, 32000, 0, 1}, gpu, variants});
  add({"large-grouped", {32000, 32000, 0, 32}});
  add({"medium", {8201, 4103, 0, 1}});
  add({"medium-grouped", {8192, 8192, 0, 8}});
  add({"small", {1024, 512, 0, 1}});
  add({"few-points", {4096, 5, 0, 1}});
  add({"cpu-medium", {8201, 4103, 0, 1}, cpu});
  return all;
}

}  // namespace

Benchmark nearest_benchmark() {
  const Names variants{"normal", "offset", "clusters", "outlier"};
  return {.name = "nearest",
          .summary = "The exact nearest neighbour",
          .axes = {"queries", "points", "features", "groups"},
          .variants = variants,
          .default_variants = {"normal"},
          .default_gpu_dtypes = {br::f32},
          .workloads = workloads(variants),
          .set_up = set_up,
          .objection = objection};
}

}  // namespace bench
