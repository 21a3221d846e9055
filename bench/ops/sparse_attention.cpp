#include <backreel/backreel.h>
#include <backreel/reference.h>

#include <limits>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"
#include "bench/harness/floors.h"
#include "bench/harness/format.h"
#include "bench/ops/layer.h"

// At the longest length q, the result and their gradients nearly fill an 80 GB card, so nothing here copies
// one.
namespace bench {
namespace {

constexpr const char* kBackward = "backward";
// Bounds the temporaries of making the lists and of checking.
constexpr std::int64_t kChunkElements = std::int64_t{1} << 26;

struct SparseShape {
  explicit SparseShape(const Sizes& shape)
      : batch(shape[0]),
        queries(shape[1]),
        keys(shape[2]),
        heads(shape[3]),
        groups(shape[4]),
        width(shape[5]),
        value_width(shape[6]),
        count(shape[7]) {}
  std::int64_t batch, queries, keys, heads, groups, width, value_width, count;
};

// What topk_selector keeps of random scores in causal windows, changed as the variant says.
br::Tensor draw_lists(const SparseShape& n, const std::string& variant, br::Device device) {
  if (variant == "one-key") {
    return br::zeros({n.batch, n.queries, n.groups, n.count}, {.dtype = br::i32, .device = device});
  }
  const std::int64_t chunk_queries =
      std::max<std::int64_t>(kChunkElements / (n.batch * n.keys * n.groups), 1);
  br::Tensors chunks;
  for (const br::Tensor& ends :
       br::split(causal_window_ends(n.batch, n.queries, n.keys, device), chunk_queries, 1)) {
    const br::Tensor scores = br::randn({n.batch, ends.size(1), n.keys, n.groups}, {.device = device});
    const br::Tensor lists = br::topk_selector(scores, {}, ends, n.count);
    if (variant == "shared-key") lists.select(3, 0).fill_(0);
    chunks.push_back(variant == "shuffled"
                         ? br::gather(lists, 3, br::argsort(br::rand(lists.shape(), {.device = device})))
                         : lists);
  }
  return br::cat(chunks, 1);
}

// One group of one sequence. Keys, values and lists are matrices, and the rest are [queries, heads, width].
// Gradients are undefined for forward alone, and `dv` also where v is a view of k on the tape.
struct Group {
  br::Tensor q, k, v, lists, dy, out, dq, dk, dv;
};

// Gathering the listed keys on the device spares the host a copy of them all.
void check_queries(const Group& g) {
  const Sizes queries = sample_positions(g.q.size(0), {}, 4);
  const Sizes heads = sample_positions(g.q.size(1), {}, 2);
  br::Tensors outs;
  br::Tensors dqs;
  for (const std::int64_t query : queries) {
    Sizes listed = g.lists.select(0, query).to_vector<std::int64_t>();
    std::erase(listed, -1);
    const auto of_query = [&](const br::Tensor& x) {
      return pick(x.select(0, query), 0, heads).reshape({1, 1, -1, x.size(2)});
    };
    const auto of_keys = [&](const br::Tensor& x) {
      return pick(x, 0, listed).reshape({1, -1, 1, x.size(1)});
    };
    const br::Tensors in{of_query(g.q), of_keys(g.k), of_keys(g.v)};
    outs.push_back(br::reference::attention(in[0], in[1], in[2]));
    if (g.dy.defined()) {
      dqs.push_back(br::reference::attention_backward(of_query(g.dy), in[0], in[1], in[2]).dq);
    }
  }
  const auto require = [&](const std::string& what, const br::Tensor& actual, const br::Tensors& rows) {
    const br::Tensor expected = br::cat(rows, 1).squeeze(0);
    // A list of one key has a dq of 0, of which the reference leaves only its own rounding.
    require_near(what, pick(pick(actual, 0, queries), 1, heads),
                 br::where(br::abs(expected) < 1e-10, 0, expected));
  };
  require("the output", g.out, outs);
  if (g.dy.defined()) require("dq", g.dq, dqs);
}

// A key's gradients have terms from thousands of queries, so they come from elementary ops in f32.
void check_key(const Group& g, std::int64_t key) {
  const br::Tensor k = g.k.to(br::f32);
  const double scale = 1 / std::sqrt(k.size(1));
  Sizes readers;
  for (std::int64_t query = 0;
       const std::int64_t times : br::sum(g.lists == key, 1).to_vector<std::int64_t>()) {
    if (times > 0) readers.push_back(query);
    ++query;
  }
  br::Tensor dk = br::zeros({k.size(1)}, k.options());
  br::Tensor dv = br::zeros({g.v.size(1)}, k.options());
  const std::int64_t chunk_queries =
      std::max<std::int64_t>(kChunkElements / (g.lists.size(1) * k.size(1)), 1);
  for (std::int64_t first = 0; first < std::ssize(readers); first += chunk_queries) {
    const Sizes chunk(readers.begin() + first,
                      readers.begin() + std::min(first + chunk_queries, std::ssize(readers)));
    const auto rows = [&](const br::Tensor& x) { return pick(x, 0, chunk).to(br::f32); };
    const br::Tensor lists = pick(g.lists, 0, chunk);
    const br::Tensor q = rows(g.q);
    const br::Tensor dy = rows(g.dy);
    const br::Tensor scores = br::matmul(q, br::embedding(br::relu(lists), k).transpose(1, 2)) * scale;
    const br::Tensor all =
        br::softmax(br::where(lists.unsqueeze(1) >= 0, scores, -std::numeric_limits<double>::infinity()), 2);
    const br::Tensor p = br::sum(br::where(lists.unsqueeze(1) == key, all, 0), 2, true);
    const br::Tensor dscore = p * br::sum(dy * (g.v.select(0, key).to(br::f32) - rows(g.out)), 2, true);
    dk = dk + br::sum(dscore * q, {0, 1}) * scale;
    dv = dv + br::sum(p * dy, {0, 1});
  }
  const std::string what = text("the gradients of key ", key);
  if (g.dv.defined()) {
    // Together, since dk alone may nearly cancel.
    require_near(what, br::cat({g.dk.select(0, key), g.dv.select(0, key)}), br::cat({dk, dv}));
  } else {
    require_near(what, g.dk.select(0, key),
                 dk + br::cat({dv, br::zeros({dk.size(0) - dv.size(0)}, k.options())}));
  }
}

// The first group of the first sequence, and the last of the last.
void check(const SparseShape& n, const Layer& layer, const br::Tensor& indices, br::Tensors answer) {
  const br::Tensors& in = layer.inputs;
  answer.resize(4);
  for (const std::int64_t position : sample_positions(n.batch * n.groups, {}, 0)) {
    const auto heads = [&](const br::Tensor& x) {
      if (!x.defined()) return x;
      return br::split(x.select(0, position / n.groups), x.size(2) / n.groups, 1)[position % n.groups];
    };
    const auto keys = [&](const br::Tensor& x) { return x.defined() ? heads(x).squeeze(1) : x; };
    const Group group{heads(in[0]),     keys(in[1]),     keys(in.back().slice(3, 0, n.value_width)),
                      keys(indices),    heads(layer.dy), heads(answer[0]),
                      heads(answer[1]), keys(answer[2]), keys(answer[3])};
    check_queries(group);
    if (!layer.dy.defined()) continue;
    for (const std::int64_t key : sample_positions(n.keys, {}, 2)) check_key(group, key);
  }
}

// Runs forward once, and gives a call that answers as the layer does by backward alone.
std::function<br::Tensors()> backward_of(const Layer& layer) {
  br::Tensors leaves;
  for (const br::Tensor& input : layer.inputs) leaves.push_back(input.detach().set_requires_grad());
  return [leaves, out = layer.function(leaves), dy = layer.dy]() mutable {
    out.backward(dy, {.retain_tape = true});
    br::Tensors answer{out.detach()};
    for (br::Tensor& leaf : leaves) {
      answer.push_back(leaf.grad());
      leaf.clear_grad();
    }
    return answer;
  };
}

Fixture set_up(const Case& c, Machine& machine) {
  const SparseShape n(c.shape);
  const br::Options data{.dtype = c.dtype, .device = machine.device()};
  const br::Tensor indices = draw_lists(n, c.variant, machine.device());
  const auto pairs = br::sum(indices >= 0).item<std::int64_t>();

  const bool has_own_values = c.variant == "own-values";
  const auto attend = [indices, value_width = n.value_width](const br::Tensors& in) {
    return br::sparse_attention(in[0], in[1], in.size() > 2 ? in[2] : in[1].slice(3, 0, value_width),
                                indices);
  };
  Layer layer{attend,
              {br::randn({n.batch, n.queries, n.heads, n.width}, data),
               br::randn({n.batch, n.keys, n.groups, n.width}, data)},
              c.has(kForward) ? br::Tensor{} : br::randn({n.batch, n.queries, n.heads, n.value_width}, data)};
  if (c.variant == "apart") layer.inputs.push_back(layer.inputs[1].slice(3, 0, n.value_width));
  if (has_own_values) layer.inputs.push_back(br::randn({n.batch, n.keys, n.groups, n.value_width}, data));

  const bool is_backward_alone = c.has(kBackward) && !c.has(kForward);
  const std::function<br::Tensors()> answer = is_backward_alone ? backward_of(layer) : layer;
  // Backward counts as 2.5 forwards, as attention's five products do beside its two.
  const double forwards = (is_backward_alone ? 0 : 1) + (c.has(kForward) ? 0 : 2.5);
  const std::int64_t per_pair = n.heads / n.groups * (n.width + n.value_width);
  const double multiply_adds = forwards * static_cast<double>(pairs * per_pair);
  const std::int64_t keys_read = std::min(pairs, n.batch * n.keys * n.groups);
  const br::Tensor listed = br::ones({keys_read, n.width + (has_own_values ? n.value_width : 0)}, data);
  return {.answer = answer,
          .check = std::bind_front(check, n, layer, indices),
          .passes = {is_backward_alone ? Call{kBackward, answer} : layer.as_pass()},
          .floors = {large_gemms_floor(multiply_adds, c.dtype, machine),
                     {"read", [listed, &machine] { machine.read_write({listed}); }}},
          .work = {2 * multiply_adds, Work::Unit::flop}};
}

std::string why_invalid(const Case& c) {
  const SparseShape n(c.shape);
  if (n.heads % n.groups != 0) return "the groups must divide the heads";
  if (n.queries > n.keys) return "causal queries must not outnumber the keys";
  if (std::min(n.keys, n.count) < 2) return "the keys and the count must be 2 or more";
  return c.variant != "own-values" && n.value_width > n.width ? "a view of k cannot be wider than k" : "";
}

std::vector<Workload> workloads() {
  using enum Workload::SizedFor;
  const Sizes deepseek{1, 32768, 32768, 128, 1, 576, 512, 2048};
  const Sizes longest{1, 131072, 131072, 128, 1, 576, 512, 2048};
  return forward_and_both({{"deepseek", deepseek},
                           {"deepseek-backward", deepseek, gpu, {}, {}, {kBackward}},
                           {"longest", longest},
                           {"longest-backward", longest, gpu, {}, {}, {kBackward}},
                           {"hard", deepseek, gpu, {"shared-key", "one-key", "shuffled", "apart"}},
                           {"odd", {3, 1501, 3001, 100, 1, 576, 512, 1001}},
                           {"grouped", {1, 4096, 4096, 32, 8, 128, 128, 512}, gpu, {"own-values"}},
                           {"decode", {1, 1, 131072, 128, 1, 576, 512, 2048}, gpu, {}, {}, {kForward}},
                           {"decode", {64, 1, 32768, 128, 1, 576, 512, 2048}, gpu, {}, {}, {kForward}},
                           {"cpu-small", {1, 512, 2048, 16, 1, 576, 512, 256}, cpu},
                           {"cpu-grouped", {1, 1024, 1024, 8, 2, 128, 128, 128}, cpu, {"own-values"}}});
}

}  // namespace

Benchmark sparse_attention_benchmark() {
  return {.name = "sparse_attention",
          .summary = "Attention to the keys that each query lists: forward, backward, and both",
          .axes = {"batch", "queries", "keys", "heads", "groups", "width", "value_width", "count"},
          .variants = {"selected", "shared-key", "one-key", "shuffled", "apart", "own-values"},
          .default_variants = {"selected"},
          .default_gpu_dtypes = {br::bf16},
          .switches = {forward_switch(), {kBackward, "Time backward alone, unless --forward is given"}},
          .workloads = workloads(),
          .set_up = set_up,
          .why_invalid = why_invalid};
}

}  // namespace bench
