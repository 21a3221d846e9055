#include <algorithm>

#include "tests/stress/program_builder.h"

// GEMMs, norms, losses and experts, as steps of random programs.
namespace backreel::testing {
namespace {

void draw_matmul(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  Shape shape;
  if (any_bool()) shape.push_back(x.dim() > 2 && x.size(-3) != 1 ? x.size(-3) : b.any_size());
  shape.push_back(x.size(-1));
  if (shape.size() > 1 || any_between(0, 3) > 0) shape.push_back(b.any_size());
  const Value y = b.of_shape(shape);
  STEP(matmul(x, y), x, y);
}

void draw_addmm(ProgramBuilder& b) {
  const Value x = b.of_rank(2);
  const Value y = b.of_shape({x.size(-1), b.any_size()});
  const Value addend = b.of_shape(any_narrowing(resized(x.shape(), -1, y.size(1))));
  STEP(addmm(addend, x, y), addend, x, y);
}

void draw_linear(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const Value weight = b.of_shape({b.any_size(), x.size(-1)});
  const std::optional<Value> bias = b.maybe_of_shape({weight.size(0)});
  STEP(linear(x, weight, bias), x, weight, bias);
}

void draw_softmax(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  STEP(softmax(x, axis), x, axis);
}

void draw_log_softmax(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  STEP(log_softmax(x, axis), x, axis);
}

void draw_rms_norm(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const Value gain = b.of_shape({x.size(-1)});
  // With the default eps, a row of zeros would magnify rounding 300 times.
  STEP(rms_norm(x, gain, 0.1), x, gain);
}

void draw_group_norm(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const std::optional<Value> gain = b.maybe_of_shape({x.size(-1)});
  const std::optional<Value> bias = b.maybe_of_shape({x.size(-1)});
  const int64_t groups = std::max<int64_t>(any_factoring(x.size(-1), 2)[0], 1);
  any_bool() ? STEP(layer_norm(x, gain, bias, 0.1), x, gain, bias)
             : STEP(group_norm(x, groups, gain, bias, 0.1), x, groups, gain, bias);
}

// The second may be ignored.
Tensor any_targets(int64_t rows, int64_t classes) {
  require(rows > 0);
  Tensor targets = any_indices(classes, {rows});
  targets.slice(0, 1, any_between(1, 2)).fill_(-100);
  return targets;
}

void draw_cross_entropy(ProgramBuilder& b) {
  const Value logits = b.of_rank(2, 2);
  const Tensor targets = any_targets(logits.size(0), logits.size(1));
  const auto reduction = static_cast<int>(any_between(0, 2));
  STEP(cross_entropy(logits, targets, {Reduction(reduction)}).to(logits.dtype()), logits, targets, reduction);
}

void draw_linear_cross_entropy(ProgramBuilder& b) {
  const Value x = b.of_rank(2, 2);
  const Value weight = b.of_shape({b.any_size(), x.size(1)});
  const Tensor targets = any_targets(x.size(0), weight.size(0));
  const auto reduction = static_cast<int>(any_between(0, 2));
  STEP(linear_cross_entropy(x, weight, targets, {Reduction(reduction)}).to(x.dtype()), x, weight, targets,
       reduction);
}

void draw_mse_loss(ProgramBuilder& b) {
  const Value x = b.any();
  require(x.numel() > 0);
  const Value y = b.of_shape(x.shape());
  STEP(mse_loss(x, y).to(x.dtype()), x, y);
}

void draw_gmm(ProgramBuilder& b) {
  const Value x = b.of_rank(2, 2);
  const Tensor sizes = tensor(sizes_between(any_boundaries(x.size(0), any_between(1, 4))));
  const bool trans_b = any_bool();
  const int64_t width = b.any_size();
  const Value y = b.of_shape({sizes.numel(), trans_b ? width : x.size(1), trans_b ? x.size(1) : width});
  const Activation activation =
      any_of(std::array{Activation::none, Activation::relu, Activation::squared_relu});
  STEP(gmm(x, y, sizes, {.trans_b = trans_b, .activation = activation}), x, y, sizes, trans_b, activation);
}

void draw_dispatch(ProgramBuilder& b) {
  const Value x = b.of_rank(2, 2);
  const Tensor experts = any_indices(3, {x.size(0), any_between(1, 2)});
  STEP(Routing(experts, 3).dispatch(x), experts, x);
}

void draw_combine(ProgramBuilder& b) {
  const Value rows = b.of_rank(2, 2);
  const Tensor experts = any_indices(3, any_factoring(rows.size(0), 2));
  const Value weights = b.of_shape(experts.shape());
  if (any_bool()) {
    STEP(Routing(experts, 3).combine(rows, weights), experts, rows, weights);
    return;
  }
  const Value residual = b.of_shape({experts.size(0), rows.size(1)});
  STEP(Routing(experts, 3).combine(rows, weights, residual), experts, rows, weights, residual);
}

Tensor mixture_of_experts(const Tensor& tokens, const Tensor& scores, const Tensor& experts) {
  const TopK chosen = topk(scores, 2);
  const Routing routing(chosen.indices, experts.size(0));
  const Tensor answers = gmm(routing.dispatch(tokens), experts, routing.batch_sizes());
  return routing.combine(answers, softmax(chosen.values, -1));
}

void draw_mixture_of_experts(ProgramBuilder& b) {
  const Value tokens = b.of_rank(2, 2);
  const Value scores = b.without_ties(b.of_shape({tokens.size(0), 3}));
  const Value experts = b.of_shape({3, tokens.size(1), b.any_size()});
  STEP(mixture_of_experts(tokens, scores, experts), tokens, scores, experts);
}

void draw_moe(ProgramBuilder& b) {
  const Value x = b.of_rank(2, 2);
  const int64_t count = any_between(1, 3);
  const Tensor experts = any_indices(count + 1, {x.size(0), any_between(1, 2)}) - 1;
  const Value weights = b.of_shape(experts.shape());
  const auto activation = static_cast<int>(any_between(0, 2));
  const int64_t hidden = b.any_size();
  const bool is_gated = ExpertActivation(activation) != ExpertActivation::squared_relu;
  const Value gate_up = b.of_shape({count, is_gated ? 2 * hidden : hidden, x.size(1)});
  const Value down = b.of_shape({count, x.size(1), hidden});
  const std::optional<Value> residual = b.maybe_of_shape(x.shape());
  STEP(moe(x, experts, weights, gate_up, down, {ExpertActivation(activation), residual}), x, experts, weights,
       gate_up, down, activation, residual);
}

}  // namespace

StepKinds layer_steps() {
  return {{"matmul", draw_matmul},
          {"addmm", draw_addmm},
          {"linear", draw_linear},
          {"softmax", draw_softmax},
          {"log_softmax", draw_log_softmax},
          {"rms_norm", draw_rms_norm},
          {"layer_norm or group_norm", draw_group_norm},
          {"cross_entropy", draw_cross_entropy},
          {"linear_cross_entropy", draw_linear_cross_entropy},
          {"mse_loss", draw_mse_loss},
          {"gmm", draw_gmm},
          {"dispatch", draw_dispatch},
          {"combine", draw_combine},
          {"mixture of experts", draw_mixture_of_experts},
          {"moe", draw_moe}};
}

}  // namespace backreel::testing
