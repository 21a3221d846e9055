#include <backreel/elementwise.h>
#include <backreel/reference.h>
#include <backreel/topk.h>

#include <numeric>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"

namespace bench {
namespace {

constexpr std::int64_t kInterleavedGroups = 4;
// Runs of equal scores, which leave fewer independent ones in the kernel's sample.
constexpr std::int64_t kStep = 64;

struct TopkShape {
  explicit TopkShape(const Sizes& shape) : rows(shape[0]), length(shape[1]), k(shape[2]) {}
  std::int64_t rows, length, k;
};

// [1, queries, length, groups], with one row for each query and group.
br::Tensor make_scores(const Case& c, br::Device device) {
  const auto [rows, length, k] = TopkShape(c.shape);
  const std::int64_t groups = c.variant == "interleaved" ? kInterleavedGroups : 1;
  const br::Shape shape{1, rows / groups, length, groups};
  const br::Options data{.dtype = c.dtype, .device = device};
  if (c.variant == "sorted") return br::linspace(-1, 1, length, data).unsqueeze(1).expand(shape).contiguous();
  if (c.variant == "constant") return br::ones(shape, data);
  if (c.variant == "half-zero") return br::relu(br::randn(shape, data));
  if (c.variant == "stepped") {
    const br::Tensor steps = br::randn({1, rows, (length + kStep - 1) / kStep, 1}, data);
    return steps.expand({1, rows, steps.size(2), kStep})
        .reshape({1, rows, -1, 1})
        .slice(2, 0, length)
        .contiguous();
  }
  if (c.variant == "offset") return 1000 + br::rand(shape, data);
  return br::randn(shape, data);
}

// Windows that grow evenly, up to the whole of the last row.
Sizes causal_ends(const TopkShape& shape) {
  Sizes ends;
  for (std::int64_t row = 1; row <= shape.rows; ++row) {
    ends.push_back(((row * shape.length) + shape.rows - 1) / shape.rows);
  }
  return ends;
}

Fixture set_up(const Case& c, Machine& machine) {
  const TopkShape shape(c.shape);
  const br::Tensor scores = make_scores(c, machine.device());
  br::Tensor ends;
  br::Tensor candidate_sized = scores;
  if (c.variant == "causal") {
    const Sizes windows = causal_ends(shape);
    ends = br::tensor(windows, {1, shape.rows}, {.dtype = br::i32, .device = machine.device()});
    candidate_sized = scores.reshape({-1}).slice(0, 0, std::reduce(windows.begin(), windows.end()));
  }

  const bool best_first = c.variant == "best-first";
  const auto select = [scores, ends, best_first, k = shape.k] {
    return br::Tensors{best_first ? br::topk(scores, k, {.dim = 2}).indices
                                  : br::topk_selector(scores, {}, ends, k)};
  };
  const auto check = [scores, ends, best_first, k = shape.k](const br::Tensors& answer) {
    const Sizes queries = sample_positions(scores.size(1));
    const br::Tensor picked = pick(scores, 1, queries);
    require_close("the positions", pick(answer[0], 1, queries),
                  best_first ? br::reference::topk(picked, k, {.dim = 2}).indices
                             : br::reference::topk_selector(picked, {}, pick(ends, 1, queries), k));
  };
  return {.answer = select,
          .check = check,
          .passes = {{"forward", select}},
          .floors = {{"read", [candidate_sized, &machine] { machine.read_write({candidate_sized}); }}},
          .work = {static_cast<double>(bytes_of(candidate_sized).size()), Work::Unit::byte}};
}

std::string why_invalid(const Case& c) {
  const auto [rows, length, k] = TopkShape(c.shape);
  if (k > length) return "k must not exceed the length";
  if (c.variant == "interleaved" && rows % kInterleavedGroups != 0) {
    return "the rows must be a multiple of " + std::to_string(kInterleavedGroups);
  }
  return "";
}

}  // namespace

Benchmark topk_benchmark() {
  using enum Workload::SizedFor;
  const Names variants{"normal",  "sorted", "constant",    "half-zero", "offset",
                       "stepped", "causal", "interleaved", "best-first"};
  return {.name = "topk",
          .summary = "topk_selector, or topk in the variant best-first",
          .axes = {"rows", "length", "k"},
          .variants = variants,
          .default_variants = {"normal"},
          .default_gpu_dtypes = {br::f32},
          .workloads = {{"long", {32768, 65536, 1024}, gpu, variants},
                        {"long", {32768, 65536, 1024}, gpu, {"normal"}, {br::bf16}},
                        {"longest", {32768, 131072, 2048}},
                        {"odd", {4096, 32771, 1000}},
                        {"few-rows", {64, 131072, 2048}},
                        {"large-k", {1024, 262144, 16384}},
                        {"half-row", {1024, 65536, 30000}},
                        {"few-rows-large-k", {16, 1048576, 100000}},
                        {"medium", {4096, 2048, 64}},
                        {"small", {1024, 1024, 32}},
                        {"router", {65536, 128, 8}},
                        {"cpu-long", {512, 65536, 1024}, cpu},
                        {"cpu-large-k", {32, 1048576, 100000}, cpu},
                        {"cpu-medium", {4096, 2048, 64}, cpu},
                        {"cpu-router", {65536, 128, 8}, cpu}},
          .set_up = set_up,
          .why_invalid = why_invalid};
}

}  // namespace bench
