#include <backreel/elementwise.h>
#include <backreel/indexing.h>
#include <backreel/matmul.h>
#include <backreel/reductions.h>
#include <backreel/reference.h>

#include "tools/check/commands.h"
#include "tools/check/verdict.h"

namespace checker {
namespace {

// In f64. `dy` is undefined where no gradient is checked.
struct Layer {
  Tensor x, weights, gate_up, down, dy;
  br::ExpertActivation activation;
};

// The square of the size that each result's rounding error follows. A kernel may round every intermediate, so
// sizes are carried through the layer: a sum's is the L2 norm of its terms' sizes, or its own if that is
// larger, and a product's is that of its factors. A gate counts as open, which allows for an activation that
// is accurate only in absolute terms.
struct Squares {
  Tensor y, dx, dweights, dgate_up, ddown;
};

Tensor squares_of_product(const Tensor& product, const Tensor& left_squares, const Tensor& right) {
  return br::maximum(br::square(product), br::matmul(left_squares, br::square(right)));
}

// For a layer of one expert, with a token for each of its slots.
Squares squares_of_expert(const Layer& layer) {
  const auto& [x, weights, gate_up, down, dy, activation] = layer;
  const Tensor first = gate_up.squeeze(0);
  const Tensor second = down.squeeze(0);
  const Tensor experts = br::zeros(weights.shape(), {.dtype = br::i64});
  const bool is_gated = activation != br::ExpertActivation::squared_relu;
  const std::int64_t width = second.size(1);

  const Tensor projected = br::matmul(x, first.transpose(0, 1));
  const Tensor of_projected = squares_of_product(projected, br::square(x), first.transpose(0, 1));
  const Tensor of_gate = of_projected.slice(1, 0, width);
  const Tensor of_up = is_gated ? of_projected.slice(1, width) : of_gate;
  const Tensor of_hidden = of_gate * of_up;
  const Tensor outputs = br::reference::moe(x, experts, br::ones_like(weights), gate_up, down, {activation});
  const Tensor of_weights = br::square(weights);
  Squares squares{
      of_weights * squares_of_product(outputs, of_hidden, second.transpose(0, 1)), {}, {}, {}, {}};
  if (!dy.defined()) return squares;

  const Tensor of_dhidden = squares_of_product(br::matmul(dy, second), br::square(dy), second);
  squares.dweights =
      br::maximum(br::sum(of_dhidden * of_hidden, 1, true), br::sum(br::square(dy * outputs), 1, true));
  squares.ddown = br::matmul((br::square(dy) * of_weights).transpose(0, 1), of_hidden);

  // Where a gate is half open, its error moves its slope too.
  const Tensor of_slope = br::where(br::abs(projected.slice(1, 0, width)) < 8, 1 + of_gate / 16, 1);
  const Tensor of_dup = of_dhidden * of_weights * of_gate;
  const Tensor of_dprojected =
      is_gated ? br::cat({of_dhidden * of_weights * of_up * of_slope, of_dup}, 1) : of_dup * 4;
  squares.dgate_up = br::matmul(of_dprojected.transpose(0, 1), br::square(x));
  const Tensor dx = br::reference::moe_backward(dy, x, experts, weights, gate_up, down, {activation}).dx;
  squares.dx = squares_of_product(dx, of_dprojected, first);
  return squares;
}

// So a slot of -1 and an unused expert have a size of 0, and their gradients must be exactly zero.
Squares squares_of_layer(const Layer& layer, const Tensor& experts) {
  const auto& [x, weights, gate_up, down, dy, activation] = layer;
  std::vector<std::vector<std::int64_t>> slots_of_expert(down.size(0));
  std::vector<std::vector<std::int64_t>> tokens_of_expert(down.size(0));
  const std::vector<std::int64_t> ids = experts.to_vector<std::int64_t>();
  for (std::int64_t slot = 0; slot < std::ssize(ids); ++slot) {
    if (ids[slot] < 0) continue;
    slots_of_expert[ids[slot]].push_back(slot);
    tokens_of_expert[ids[slot]].push_back(slot / experts.size(1));
  }

  const Tensor by_slot = weights.reshape({weights.numel(), 1});
  Squares all{br::zeros_like(x), br::zeros_like(x), br::zeros_like(by_slot), br::zeros_like(gate_up),
              br::zeros_like(down)};
  for (std::int64_t expert = 0; expert < down.size(0); ++expert) {
    if (slots_of_expert[expert].empty()) continue;
    const Tensor slots = br::tensor(slots_of_expert[expert]);
    const Tensor tokens = br::tensor(tokens_of_expert[expert]);
    const Squares part =
        squares_of_expert({br::index_select(x, 0, tokens), br::index_select(by_slot, 0, slots),
                           gate_up.slice(0, expert, expert + 1), down.slice(0, expert, expert + 1),
                           dy.defined() ? br::index_select(dy, 0, tokens) : dy, activation});
    all.y = br::index_add(all.y, 0, tokens, part.y);
    if (!dy.defined()) continue;
    all.dx = br::index_add(all.dx, 0, tokens, part.dx);
    all.dweights = br::index_add(all.dweights, 0, slots, part.dweights);
    all.dgate_up.select(0, expert).copy_(part.dgate_up);
    all.ddown.select(0, expert).copy_(part.ddown);
  }
  all.dweights = all.dweights.reshape(weights.shape());
  return all;
}

}  // namespace

const Op kMoe{"moe",
              {"x", "experts", "weights", "gate_up", "down"},
              {"residual", "dy"},
              {{"y"},
               {"dx", {{"dy"}}},
               {"dweights", {{"dy"}}},
               {"dgate_up", {{"dy"}}},
               {"ddown", {{"dy"}}},
               {"dresidual", {{"dy"}, {"residual"}}}}};

// Sums are not checked for a bias, since a rounded intermediate moves many of them one way.
bool check_moe(const Flags& flags, std::ostream& out) {
  const Case given(kMoe, flags);
  const auto wide = [&](const std::string& name) {
    return given.has(name) ? given.floats(name).to(br::f64) : Tensor{};
  };
  // From the file's layout of a matrix to moe's, or back.
  const auto flipped = [&](const Tensor& values) {
    return flags.transposed && values.dim() == 3 ? values.transpose(1, 2) : values;
  };
  const Layer layer{wide("x"),  wide("weights"), flipped(wide("gate_up")), flipped(wide("down")),
                    wide("dy"), flags.activation};
  const Tensor experts = given["experts"];
  const br::MoeOptions options{.activation = flags.activation, .residual = wide("residual")};
  const Tensor y = br::reference::moe(layer.x, experts, layer.weights, layer.gate_up, layer.down, options);
  const br::reference::MoeGrads grads =
      layer.dy.defined() ? br::reference::moe_backward(layer.dy, layer.x, experts, layer.weights,
                                                       layer.gate_up, layer.down, options)
                         : br::reference::MoeGrads{};
  const Squares squares = squares_of_layer(layer, experts);

  Verdict verdict(flags, given);
  const auto add = [&](const std::string& name, const Tensor& expected, const Tensor& of_terms) {
    verdict.add_computed(name, given[name], expected, br::maximum(br::sqrt(of_terms), br::abs(expected)));
  };
  add("y", y, squares.y);
  if (layer.dy.defined()) {
    add("dx", grads.dx, squares.dx);
    add("dweights", grads.dweights, squares.dweights);
    add("dgate_up", flipped(grads.dgate_up), flipped(squares.dgate_up));
    add("ddown", flipped(grads.ddown), flipped(squares.ddown));
    verdict.add_exact("dresidual", given["dresidual"], layer.dy);
  }
  return verdict.print(out);
}

}  // namespace checker
