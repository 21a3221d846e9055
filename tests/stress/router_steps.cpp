#include "tests/stress/program_builder.h"

// The router and its loss, as steps of random programs.
namespace backreel::testing {
namespace {

RouterScores scores_of(bool is_sigmoid) { return is_sigmoid ? RouterScores::sigmoid : RouterScores::softmax; }

void draw_route(ProgramBuilder& b) {
  const Value x = b.of_rank(2, 2);
  const int64_t choices = std::min(x.size(1), any_between(0, 9));
  const bool is_sigmoid = any_bool();
  const bool normalizes = any_bool();
  const double scale = any_bool() ? 1 : 2.5;
  // A leaf of its own, since biased scores that tie have different weights.
  const std::optional<Value> bias = any_bool() ? std::optional(b.new_leaf({x.size(1)})) : std::nullopt;
  STEP(route(x, choices, {scores_of(is_sigmoid), normalizes, bias, scale}).weights.to(x.dtype()), x, choices,
       is_sigmoid, normalizes, bias, scale);
}

void draw_load_balancing_loss(ProgramBuilder& b) {
  const Value x = b.of_rank(2, 2);
  const Tensor experts = randint(-1, x.size(1), {x.size(0), any_between(1, 3)});
  const bool is_sigmoid = any_bool();
  STEP(load_balancing_loss(x, experts, scores_of(is_sigmoid)).to(x.dtype()), x, experts, is_sigmoid);
}

}  // namespace

StepKinds router_steps() {
  return {{"route", draw_route}, {"load_balancing_loss", draw_load_balancing_loss}};
}

}  // namespace backreel::testing
