#include <backreel/elementwise.h>
#include <backreel/indexer.h>
#include <backreel/reference.h>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"
#include "bench/harness/floors.h"
#include "bench/harness/format.h"
#include "bench/ops/layer.h"

namespace bench {
namespace {

struct IndexerShape {
  explicit IndexerShape(const Sizes& shape)
      : batch(shape[0]),
        queries(shape[1]),
        keys(shape[2]),
        heads(shape[3]),
        width(shape[4]),
        count(shape[5]) {}
  std::int64_t batch, queries, keys, heads, width, count;
};

// `scores` are those of the sampled `queries`.
void check_scores(const br::Tensors& in, const Sizes& queries, const br::Tensor& scores) {
  constexpr std::int64_t kSampledKeys = 126;
  const Sizes keys = sample_positions(scores.size(2), {}, kSampledKeys);
  require_near(
      "the scores", pick(scores, 2, keys),
      br::reference::indexer_scores(pick(in[0], 1, queries), pick(in[1], 1, keys), pick(in[2], 1, queries)));
}

// The reference would break near-ties another way, so it selects from the library's scores.
void check_selection(const br::Tensors& in, const br::Tensor& ends, std::int64_t count,
                     const br::Tensors& answer) {
  const Sizes queries = sample_positions(ends.size(1));
  const br::Tensor scores = br::indexer_scores(pick(in[0], 1, queries), in[1], pick(in[2], 1, queries));
  check_scores(in, queries, scores);
  require_close("the selection", pick(answer[0], 1, queries),
                br::reference::topk_selector(scores, {}, pick(ends, 1, queries), count));
}

void check_layer(const Layer& layer, const br::Tensors& answer) {
  const br::Tensors& in = layer.inputs;
  const Sizes queries = sample_positions(in[0].size(1), {}, 2);
  check_scores(in, queries, pick(answer[0], 1, queries));
  if (!layer.dy.defined()) return;

  const br::reference::IndexerGrads by_query = br::reference::indexer_scores_backward(
      pick(layer.dy, 1, queries), pick(in[0], 1, queries), in[1], pick(in[2], 1, queries));
  require_near("dq", pick(answer[1], 1, queries), by_query.dq);
  // The weights are f32, but their gradient may come from rounded intermediates.
  require_near("dweights", pick(answer[3], 1, queries).to(in[0].dtype()), by_query.dweights);
  const Sizes keys = sample_positions(in[1].size(1), {}, 2);
  require_near(
      "dk", pick(answer[2], 1, keys),
      br::reference::indexer_scores_backward(pick(layer.dy, 2, keys), in[0], pick(in[1], 1, keys), in[2]).dk);
}

Fixture selection_fixture(const IndexerShape& n, const br::Tensors& inputs) {
  const br::Tensor ends = causal_window_ends(n.batch, n.queries, n.keys, inputs[0].device());
  const Layer layer{[ends, count = n.count](const br::Tensors& in) {
                      return br::indexer_topk(in[0], in[1], in[2], {}, ends, count);
                    },
                    inputs,
                    {}};
  const Call pass = layer.as_pass();
  std::size_t scratch = pass.memory.value_or(Memory{}).peak - (n.batch * n.queries * n.count * sizeof(int));
  for (const br::Tensor& input : inputs) scratch -= bytes_of(input).size();
  return {.answer = layer,
          .check = std::bind_front(check_selection, inputs, ends, n.count),
          .passes = {pass},
          .floors = {},
          .work = {},
          .note = text("scratch ", std::ceil(in_mib(scratch)), " MiB")};
}

Fixture scores_fixture(const IndexerShape& n, br::Tensors inputs, bool backward) {
  br::Tensor dy;
  if (backward) {
    dy = br::randn({n.batch, n.queries, n.keys, 1}, {.device = inputs[0].device()});
    // Products of multiples of 1/64 add up exactly, so no rounding moves one across relu's kink.
    for (br::Tensor& x : std::span(inputs).first(2)) x = (x * 64).to(br::i32).to(x.dtype()) / 64;
  }
  const Layer layer{[](const br::Tensors& in) { return br::indexer_scores(in[0], in[1], in[2]); }, inputs,
                    dy};
  return {.answer = layer,
          .check = std::bind_front(check_layer, layer),
          .passes = {layer.as_pass()},
          .floors = {},
          .work = {}};
}

Fixture set_up(const Case& c, Machine& machine) {
  const IndexerShape n(c.shape);
  const br::Options data{.dtype = c.dtype, .device = machine.device()};
  const br::Tensors inputs{br::randn({n.batch, n.queries, n.heads, n.width}, data),
                           br::randn({n.batch, n.keys, n.width}, data),
                           br::randn({n.batch, n.queries, n.heads}, {.device = machine.device()})};
  const bool selects = c.variant == "topk";
  const bool backward = !selects && !c.has(kForward);
  Fixture fixture = selects ? selection_fixture(n, inputs) : scores_fixture(n, inputs, backward);

  const std::int64_t pairs = (n.queries * n.keys) - (selects ? n.queries * (n.queries - 1) / 2 : 0);
  const double multiply_adds =
      (backward ? 3 : 1) * static_cast<double>(n.batch * pairs) * static_cast<double>(n.heads * n.width);
  fixture.floors = {large_gemms_floor(multiply_adds, c.dtype, machine),
                    {"read", [k = inputs[1], &machine] { machine.read_write({k}); }}};
  fixture.work = n.queries == 1 ? Work{static_cast<double>(bytes_of(inputs[1]).size()), Work::Unit::byte}
                                : Work{2 * multiply_adds, Work::Unit::flop};
  return fixture;
}

std::string why_invalid(const Case& c) {
  const IndexerShape n(c.shape);
  return c.variant == "topk" && n.queries > n.keys ? "causal queries must not outnumber the keys" : "";
}

}  // namespace

Benchmark indexer_benchmark() {
  using enum Workload::SizedFor;
  const Sizes modest{1, 2048, 2048, 64, 128, 2048};
  const Sizes cpu_modest{1, 512, 512, 16, 128, 512};
  return {.name = "indexer",
          .summary = "indexer_topk in causal windows, or indexer_scores in the variant scores",
          .axes = {"batch", "queries", "keys", "heads", "width", "count"},
          .variants = {"topk", "scores"},
          .default_variants = {"topk"},
          .default_gpu_dtypes = {br::bf16},
          .switches = {forward_switch()},
          .workloads = {{"deepseek", {1, 32768, 32768, 64, 128, 2048}},
                        {"longest", {1, 131072, 131072, 64, 128, 2048}},
                        {"odd", {3, 5003, 9001, 32, 120, 1000}},
                        {"decode", {1, 1, 131072, 64, 128, 2048}},
                        {"decode", {64, 1, 32768, 64, 128, 2048}},
                        {"training", modest, gpu, {"scores"}, {}, {kForward}},
                        {"training", modest, gpu, {"scores"}},
                        {"cpu-small", {1, 2048, 2048, 16, 128, 256}, cpu},
                        {"cpu-training", cpu_modest, cpu, {"scores"}, {}, {kForward}},
                        {"cpu-training", cpu_modest, cpu, {"scores"}}},
          .set_up = set_up,
          .why_invalid = why_invalid};
}

}  // namespace bench
