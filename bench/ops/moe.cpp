#include <backreel/backreel.h>

#include <functional>
#include <memory>
#include <numeric>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/draws.h"
#include "bench/harness/floors.h"
#include "bench/harness/format.h"
#include "bench/ops/layer.h"

namespace bench {
namespace {

constexpr const char* kGeglu = "geglu";
constexpr const char* kSquaredRelu = "squared-relu";
constexpr const char* kTransposed = "transposed";
constexpr std::int64_t kMaxDecodedTokens = 64;
constexpr double kDyDeviation = 0.125;

struct MoeShape {
  explicit MoeShape(const Sizes& shape)
      : tokens(shape[0]), width(shape[1]), hidden(shape[2]), experts(shape[3]), choices(shape[4]) {}
  std::int64_t tokens, width, hidden, experts, choices;
};

// Three ways to compute the layer, each from x, the router and the two matrices as they are stored.
struct Ways {
  std::int64_t choices;
  br::ExpertActivation activation;
  bool is_transposed;

  // As [experts, out, in].
  br::Tensor view(const br::Tensor& stored) const { return is_transposed ? stored.transpose(1, 2) : stored; }

  br::Tensor activate(const br::Tensor& gate_up) const {
    if (activation == br::ExpertActivation::squared_relu) return br::squared_relu(gate_up);
    const br::Tensors halves = br::split(gate_up, gate_up.size(1) / 2, 1);
    return activation == br::ExpertActivation::swiglu ? br::swiglu(halves[0], halves[1])
                                                      : br::gelu(halves[0]) * halves[1];
  }

  br::Tensor fused(const br::Tensors& in) const {
    const br::Route chosen = br::route(br::linear(in[0], in[1]), choices);
    return br::moe(in[0], chosen.experts, chosen.weights, view(in[2]), view(in[3]), {activation});
  }

  br::Tensor composed(const br::Tensors& in) const {
    const br::TopK chosen = br::topk(br::linear(in[0], in[1]), choices);
    const br::Routing routing(chosen.indices, in[1].size(0));
    const auto times = [&](const br::Tensor& rows, const br::Tensor& matrices, br::Activation then = {}) {
      return br::gmm(rows, matrices, routing.batch_sizes(), {.trans_b = !is_transposed, .activation = then});
    };
    const br::Tensor hidden = activation == br::ExpertActivation::squared_relu
                                  ? times(routing.dispatch(in[0]), in[2], br::Activation::squared_relu)
                                  : activate(times(routing.dispatch(in[0]), in[2]));
    return routing.combine(times(hidden, in[3]), br::softmax(chosen.values, -1));
  }

  // In elementary ops and in f32, an expert at a time: the reference would take hours.
  br::Tensor plain(const br::Tensors& in) const {
    const br::Tensor x = in[0].to(br::f32);
    const br::TopK chosen = br::topk(br::linear(x, in[1].to(br::f32)), choices);
    const br::Tensor weights = br::softmax(chosen.values, -1).reshape({-1, 1});
    std::vector<Sizes> slots(in[1].size(0));
    std::vector<Sizes> tokens(in[1].size(0));
    for (std::int64_t slot = 0; const std::int64_t expert : chosen.indices.to_vector<std::int64_t>()) {
      tokens[expert].push_back(slot / choices);
      slots[expert].push_back(slot++);
    }
    br::Tensor y = br::zeros(x.shape(), {.device = x.device()});
    for (std::int64_t expert = 0; expert < std::ssize(slots); ++expert) {
      if (slots[expert].empty()) continue;
      const auto times = [&](const br::Tensor& rows, const br::Tensor& matrices) {
        return br::linear(rows, view(matrices).select(0, expert).to(br::f32));
      };
      const br::Tensor own = br::tensor(tokens[expert]);
      const br::Tensor outputs = times(activate(times(br::index_select(x, 0, own), in[2])), in[3]);
      y = br::index_add(y, 0, own, outputs * br::index_select(weights, 0, br::tensor(slots[expert])));
    }
    return y.to(in[0].dtype());
  }
};

br::ExpertActivation activation_of(const Case& c) {
  if (c.has(kSquaredRelu)) return br::ExpertActivation::squared_relu;
  return c.has(kGeglu) ? br::ExpertActivation::geglu : br::ExpertActivation::swiglu;
}

// [tokens, experts]. The k best of log-weights plus Gumbel noise are k draws by weight, without repeats.
br::Tensor draw_logits(const Case& c, br::Device device) {
  const MoeShape shape(c.shape);
  const br::Tensor uniform = br::rand({shape.tokens, shape.experts}, {.dtype = br::f64, .device = device});
  br::Tensor logits = -br::log(-br::log(uniform));
  if (c.variant == "skewed") {
    logits = logits + br::log(br::tensor(zipf_weights(shape.experts), {.device = device}));
  }
  return (logits - br::mean(logits)).to(c.dtype);
}

// The logits are the first features of x, and a router only picks them out. So they are exact in any dtype,
// and every way chooses the same experts. The experts that get a token come first.
//
// The CPU's caches are not flushed. There each further router sends the tokens to as many other experts.
br::Tensors routers_for(const Sizes& loads, const br::Tensor& x) {
  Sizes features(loads.size());
  std::iota(features.begin(), features.end(), 0);
  const auto unused = std::ranges::stable_partition(features, [&](std::int64_t i) { return loads[i] > 0; });
  const std::int64_t used = unused.begin() - features.begin();
  br::Tensors routers(x.device().is_cpu() ? std::ssize(loads) / used : 1);
  for (br::Tensor& router : routers) {
    router = (br::tensor(features).unsqueeze(1) == br::arange(x.size(1))).to(x.dtype()).to(x.device());
    std::ranges::rotate(features, features.end() - used);
  }
  return routers;
}

Sizes loads_of(const br::Tensor& logits, std::int64_t choices) {
  return br::bincount(br::topk(logits, choices).indices.reshape({-1}), logits.size(1))
      .to_vector<std::int64_t>();
}

// The GEMMs of both matrices, as if one expert had all the rows. Each is [experts, out, in].
Call dense_floor(const br::Tensors& matrices, std::int64_t rows, bool backward, Machine& machine) {
  std::vector<Call> products;
  for (const br::Tensor& all : matrices) {
    const br::Tensor x = br::randn({rows, all.size(2)}, all.options());
    products.push_back(product_floor(x, all.select(0, 0).transpose(0, 1), backward, machine));
  }
  return {"dense", [products] {
            for (const Call& product : products) product.run();
          }};
}

void check(const Layer& plain, const br::Tensors& answer) {
  const Names names{"the output", "dx", "the router's gradient", "gate_up's gradient", "down's gradient"};
  const br::Tensors expected = plain();
  // Two GEMMs round each result, and the activation between them can double an error.
  for (std::size_t i = 0; i < expected.size(); ++i) require_near(names[i], answer[i], expected[i], 2);
}

Fixture set_up(const Case& c, Machine& machine) {
  const auto [tokens, width, hidden, experts, choices] = MoeShape(c.shape);
  const Ways ways{choices, activation_of(c), c.has(kTransposed)};
  const bool backward = !c.has(kForward);
  const br::Options data{.dtype = c.dtype, .device = machine.device()};
  const auto matrices = [&](std::int64_t count, std::int64_t out, std::int64_t in) {
    return br::randn(ways.is_transposed ? br::Shape{count, in, out} : br::Shape{count, out, in}, data) /
           std::sqrt(in);
  };
  const br::Tensor gate_up = matrices(experts, (c.has(kSquaredRelu) ? 1 : 2) * hidden, width);
  const br::Tensor down = matrices(experts, width, hidden);
  const br::Tensor logits = draw_logits(c, machine.device());
  const br::Tensor x = br::cat({logits, br::randn({tokens, width - experts}, data)}, 1);
  const br::Tensor dy = backward ? br::randn(x.shape(), data) * kDyDeviation : br::Tensor{};
  const br::Tensors routers = routers_for(loads_of(logits, choices), x);
  const Sizes loads = loads_of(br::linear(x, routers[0]), choices);
  const std::int64_t used = std::ssize(loads) - std::ranges::count(loads, 0);

  const auto layer_of = [&](const auto way) {
    return Layer{std::bind_front(way, ways), {x, routers[0], gate_up, down}, dy};
  };
  // All calls share the count, so that none finds in a cache what another has read.
  const auto next_turn = [calls = std::make_shared<std::int64_t>(), turns = std::ssize(routers)] {
    return (*calls)++ % turns;
  };
  const auto pass_of = [&](Layer layer, const std::string& name) {
    Call pass = layer.as_pass(name);
    pass.run = [layer, routers, next_turn]() mutable {
      layer.inputs[1] = routers[next_turn()];
      layer();
    };
    return pass;
  };
  const auto read = [gate_up, down, used, next_turn, &machine] {
    const std::int64_t first = next_turn() * used;
    machine.read_write({gate_up.slice(0, first, first + used), down.slice(0, first, first + used)});
  };

  const auto expert_weights = static_cast<double>(gate_up.select(0, 0).numel() + down.select(0, 0).numel());
  const Work flops{(backward ? 6 : 2) * static_cast<double>(tokens * choices) * expert_weights,
                   Work::Unit::flop};
  const Work bytes{static_cast<double>(used * br::element_size(c.dtype)) * expert_weights};
  return {.answer = layer_of(&Ways::fused),
          .check = std::bind_front(check, layer_of(&Ways::plain)),
          .passes = {pass_of(layer_of(&Ways::fused), backward ? "both" : "forward"),
                     pass_of(layer_of(&Ways::composed), "composed")},
          .floors = {dense_floor({ways.view(gate_up), ways.view(down)}, tokens * choices, backward, machine),
                     {"read", read}},
          .work = backward || tokens > kMaxDecodedTokens ? flops : bytes,
          .group_sizes = loads,
          .note = text(used, " experts, loads up to ", std::ranges::max(loads))};
}

std::string why_invalid(const Case& c) {
  const MoeShape shape(c.shape);
  if (shape.choices > shape.experts) return "the choices must not exceed the experts";
  if (shape.experts > shape.width) return "the experts must not exceed the width, since x holds the logits";
  return c.has(kGeglu) && c.has(kSquaredRelu) ? "there must be one activation" : "";
}

std::vector<Workload> workloads() {
  using SizedFor = Workload::SizedFor;
  const Names as_trained{kSquaredRelu, kTransposed};
  std::vector<Workload> all = forward_and_both(
      {{"fine", {24576, 1536, 256, 128, 8}},
       {"granite", {16384, 1024, 512, 32, 8}},
       {"qwen3", {16384, 2048, 768, 128, 8}},
       {"wide", {32768, 4096, 1024, 64, 4}},
       {"odd", {8191, 1000, 360, 56, 5}},
       {"trainer-small", {4096, 256, 512, 8, 2}, SizedFor::on_request, {}, {}, as_trained},
       {"trainer-large", {16384, 1024, 1024, 32, 2}, SizedFor::on_request, {}, {}, as_trained},
       {"cpu-granite", {512, 1024, 512, 32, 8}, SizedFor::cpu},
       {"cpu-odd", {301, 203, 77, 13, 3}, SizedFor::cpu}});
  for (const std::int64_t tokens : {1, 8, 64}) {
    const Sizes qwen3{tokens, 2048, 768, 128, 8};
    all.push_back({"decode", qwen3, SizedFor::gpu, {"even"}, {}, {kForward}});
    all.push_back({"cpu-decode", qwen3, SizedFor::cpu, {"even"}, {br::f32, br::bf16}, {kForward}});
  }
  return all;
}

}  // namespace

Benchmark moe_benchmark() {
  return {.name = "moe",
          .summary = "A mixture-of-experts layer with its router: route and moe, and Routing and gmm",
          .axes = {"tokens", "width", "hidden", "experts", "choices"},
          .variants = {"even", "skewed"},
          .default_variants = {"even", "skewed"},
          .default_gpu_dtypes = {br::bf16},
          .switches = {forward_switch(),
                       {kGeglu, "Use GeGLU in place of SwiGLU"},
                       {kSquaredRelu, "Use squared ReLU, with no gate"},
                       {kTransposed, "Store the matrices as [experts, in, out], and pass transposed views"}},
          .workloads = workloads(),
          .set_up = set_up,
          .why_invalid = why_invalid};
}

}  // namespace bench
