#include <backreel/attention.h>
#include <backreel/elementwise.h>
#include <backreel/matmul.h>
#include <backreel/nn.h>

#include <limits>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"
#include "bench/harness/floors.h"
#include "bench/harness/format.h"
#include "bench/ops/layer.h"

namespace bench {
namespace {

struct AttentionShape {
  explicit AttentionShape(const Sizes& shape)
      : batch(shape[0]),
        queries(shape[1]),
        keys(shape[2]),
        heads(shape[3]),
        groups(shape[4]),
        width(shape[5]) {}
  std::int64_t batch, queries, keys, heads, groups, width;
};

// The first query and the first key of each sequence among all of the batch's, and then their numbers.
struct Sequences {
  Sizes query_starts, key_starts;
  bool causal;
};

Sequences sequences_of(const Case& c) {
  const AttentionShape n(c.shape);
  Sequences sequences{.query_starts = {}, .key_starts = {}, .causal = c.variant != "full"};
  for (std::int64_t i = 0; i <= n.batch; ++i) {
    sequences.query_starts.push_back(i * n.queries);
    sequences.key_starts.push_back(i * n.keys);
  }
  if (c.variant == "packed") {
    sequences.query_starts = sequences.key_starts = draw_boundaries(n.batch * n.queries, n.batch);
  }
  return sequences;
}

// Of a query and a key that it sees, for one head.
double count_pairs(const Sequences& sequences) {
  const Sizes queries = lengths_between(sequences.query_starts);
  const Sizes keys = lengths_between(sequences.key_starts);
  std::int64_t pairs = 0;
  for (std::size_t i = 0; i < queries.size(); ++i) {
    pairs += (queries[i] * keys[i]) - (sequences.causal ? queries[i] * (queries[i] - 1) / 2 : 0);
  }
  return static_cast<double>(pairs);
}

// One group of one sequence, in elementary ops and in f32: the reference would take minutes. Tensors are
// [heads, tokens, width]. Queries go in chunks, since the scores grow with the square of the length.
br::Tensors composed_answer(const br::Tensors& inputs, const br::Tensor& dy, bool causal) {
  constexpr std::int64_t kChunkQueries = 512;
  br::Tensors in;
  for (const br::Tensor& input : inputs) {
    in.push_back(input.to(br::f32).detach().set_requires_grad(dy.defined()));
  }
  const br::Options on_device{.device = in[0].device()};
  const std::int64_t keys = in[1].size(1);
  const br::Tensor last_keys = br::arange(keys - in[0].size(1), keys, on_device).unsqueeze(1);
  br::Tensors chunks;
  for (std::int64_t start = 0; start < in[0].size(1); start += kChunkQueries) {
    const auto chunk = [&](const br::Tensor& x) { return x.slice(-2, start, start + kChunkQueries); };
    br::Tensor scores = br::matmul(chunk(in[0]), in[1].transpose(1, 2)) / std::sqrt(in[0].size(2));
    if (causal) {
      scores = br::where(br::arange(keys, on_device) <= chunk(last_keys), scores,
                         -std::numeric_limits<double>::infinity());
    }
    const br::Tensor out = br::matmul(br::softmax(scores, 2), in[2]);
    if (dy.defined()) out.backward(chunk(dy).to(br::f32));
    chunks.push_back(out.detach());
  }
  return {br::cat(chunks, 1), in[0].grad(), in[1].grad(), in[2].grad()};
}

void check_group(const Layer& layer, const Sequences& sequences, const br::Tensors& answer,
                 std::int64_t sequence, std::int64_t group) {
  const std::int64_t groups = layer.inputs[1].size(2);
  const auto part = [&](const br::Tensor& x, bool of_keys) {
    if (!x.defined()) return x;
    const Sizes& starts = of_keys ? sequences.key_starts : sequences.query_starts;
    return x.reshape({x.size(0) * x.size(1), groups, -1, x.size(3)})
        .slice(0, starts[sequence], starts[sequence + 1])
        .select(1, group)
        .transpose(0, 1);
  };
  const br::Tensors expected = composed_answer(
      {part(layer.inputs[0], false), part(layer.inputs[1], true), part(layer.inputs[2], true)},
      part(layer.dy, false), sequences.causal);
  const Names names{"the output", "dq", "dk", "dv"};
  for (std::size_t i = 0; i < answer.size(); ++i) {
    require_near(text(names[i], " of sequence ", sequence, ", group ", group), part(answer[i], i >= 2),
                 expected[i]);
  }
}

// The first and the last group of the first, the last and a random token's sequence.
void check(const Layer& layer, const Sequences& sequences, const br::Tensors& answer) {
  const Sizes& starts = sequences.query_starts;
  for (const std::int64_t token : sample_positions(starts.back(), {}, 1)) {
    for (const std::int64_t group : sample_positions(layer.inputs[1].size(2), {}, 0)) {
      check_group(layer, sequences, answer, std::ranges::upper_bound(starts, token) - starts.begin() - 1,
                  group);
    }
  }
}

Fixture set_up(const Case& c, Machine& machine) {
  const AttentionShape n(c.shape);
  const bool packed = c.variant == "packed";
  const Sequences sequences = sequences_of(c);
  const auto normal = [&](std::int64_t length, std::int64_t heads) {
    return br::randn({packed ? 1 : n.batch, packed ? n.batch * length : length, heads, n.width},
                     {.dtype = c.dtype, .device = machine.device()});
  };
  const br::Options indices{.dtype = br::i32, .device = machine.device()};
  br::AttentionOptions options{.causal = sequences.causal};
  if (packed) options.cu_seqlens = br::tensor(sequences.query_starts, indices);
  if (c.variant == "cached") options.kv_lengths = br::tensor(Sizes(n.batch, n.keys), indices);
  const Layer layer{[options](const br::Tensors& in) { return br::attention(in[0], in[1], in[2], options); },
                    {normal(n.queries, n.heads), normal(n.keys, n.groups), normal(n.keys, n.groups)},
                    c.has(kForward) ? br::Tensor{} : normal(n.queries, n.heads)};

  // Backward has five products to forward's two.
  const double multiply_adds =
      (c.has(kForward) ? 2 : 7) * count_pairs(sequences) * static_cast<double>(n.heads * n.width);
  const Traffic cache{layer.inputs[1], layer.inputs[2]};
  const Work bytes{2 * static_cast<double>(bytes_of(cache.read).size()), Work::Unit::byte};
  return {.answer = layer,
          .check = [layer, sequences](const br::Tensors& answer) { check(layer, sequences, answer); },
          .passes = {layer.as_pass()},
          .floors = {cube_floor(multiply_adds, c.dtype, machine),
                     {"read", [cache, &machine] { machine.read_write(cache); }}},
          .work = n.queries == 1 ? bytes : Work{2 * multiply_adds, Work::Unit::flop},
          .group_sizes = packed ? lengths_between(sequences.query_starts) : Sizes{}};
}

std::string why_invalid(const Case& c) {
  const AttentionShape n(c.shape);
  if (n.heads % n.groups != 0) return "the groups must divide the heads";
  if (c.variant == "packed" && n.queries != n.keys) return "packed sequences have as many queries as keys";
  return c.variant != "full" && n.queries > n.keys ? "causal queries must not outnumber the keys" : "";
}

}  // namespace

Benchmark attention_benchmark() {
  constexpr auto kGpu = Workload::SizedFor::gpu;
  constexpr auto kCpu = Workload::SizedFor::cpu;
  return {.name = "attention",
          .summary = "Fused attention: forward, and forward with backward",
          .axes = {"batch", "queries", "keys", "heads", "groups", "width"},
          .variants = {"causal", "full", "packed", "cached"},
          .default_variants = {"causal"},
          .default_gpu_dtypes = {br::bf16},
          .switches = {forward_switch()},
          .workloads = forward_and_both(
              {{"llama", {4, 4096, 4096, 32, 8, 128}, kGpu, {"causal", "packed"}},
               {"granite", {8, 2048, 2048, 16, 8, 64}, kGpu, {"causal", "packed"}},
               {"gpt2", {16, 1024, 1024, 12, 12, 64}},
               {"odd", {3, 3001, 3001, 9, 3, 80}},
               {"decode", {1, 1, 32768, 32, 8, 128}, kGpu, {"cached"}, {}, {kForward}},
               {"decode", {8, 1, 32768, 32, 8, 128}, kGpu, {"cached"}, {}, {kForward}},
               {"decode", {1, 1, 32768, 16, 8, 64}, kGpu, {"cached"}, {}, {kForward}},
               {"decode", {8, 1, 32768, 16, 8, 64}, kGpu, {"cached"}, {}, {kForward}},
               {"cpu-smollm", {1, 2048, 2048, 9, 3, 64}, kCpu},
               {"cpu-wide", {1, 2048, 2048, 8, 2, 128}, kCpu},
               {"cpu-odd", {3, 701, 701, 9, 3, 80}, kCpu},
               {"cpu-decode", {1, 1, 32768, 16, 8, 64}, kCpu, {"cached"}, {br::f32, br::bf16}, {kForward}}}),
          .set_up = set_up,
          .why_invalid = why_invalid};
}

}  // namespace bench
