#include <utility>

#include "tests/stress/program_builder.h"

// Elementwise ops, as steps of random programs.

// An expression of `x`, which it needs above zero.
#define POSITIVE_KIND(expression)          \
  StepKind {                               \
    #expression, [](ProgramBuilder& b) {   \
      const Value x = b.positive(b.any()); \
      STEP(expression, x);                 \
    }                                      \
  }

// An expression of `x` and `y`, either of which may broadcast.
#define BINARY_KIND(expression)          \
  StepKind {                             \
    #expression, [](ProgramBuilder& b) { \
      Value x = b.any();                 \
      Value y = b.broadcasting_with(x);  \
      if (any_bool()) std::swap(x, y);   \
      STEP(expression, x, y);            \
    }                                    \
  }

namespace backreel::testing {
namespace {

void draw_division(ProgramBuilder& b) {
  Value x = b.any();
  Value other = b.broadcasting_with(x);
  if (any_bool()) std::swap(x, other);
  const Value y = b.positive(other);
  STEP(x / y, x, y);
}

void draw_where(ProgramBuilder& b) {
  const Value x = b.any();
  const Value y = b.of_shape(any_narrowing(x.shape()));
  const Value test = b.of_shape(any_narrowing(x.shape()));
  STEP(where(test > 0.317, x, y), test, x, y);
}

// Its gradients then lie side by side, where the rule of `split` may leave them.
void draw_swiglu_of_halves(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int64_t half = x.size(-1) / 2;
  require(x.size(-1) % 2 == 0);
  const Value gate = STEP(split(x, {half, half}, -1), x, half);
  const Value up{gate.number + 1, gate.sample};
  STEP(swiglu(gate, up), gate, up);
}

// Runs of a program draw their layouts from the generator, and must still agree on the mask.
Tensor seeded_dropout(const Tensor& x, int64_t seed) {
  manual_seed(seed);
  return dropout(x, 0.3);
}

void draw_dropout(ProgramBuilder& b) {
  const Value x = b.any();
  const int64_t seed = any_between(0, 1'000'000'000);
  STEP(seeded_dropout(x, seed), x, seed);
}

}  // namespace

// No step yields a threshold of `where` exactly, which would leave the choice to rounding.
StepKinds elementwise_steps() {
  return {UNARY_KIND(-x),
          UNARY_KIND(abs(x)),
          UNARY_KIND(square(x)),
          UNARY_KIND(pow(x, 3)),
          UNARY_KIND(pow(1.7, x)),
          UNARY_KIND(exp(x)),
          UNARY_KIND(sin(x)),
          UNARY_KIND(cos(x)),
          UNARY_KIND(tanh(x)),
          UNARY_KIND(sigmoid(x)),
          UNARY_KIND(relu(x)),
          UNARY_KIND(squared_relu(x)),
          UNARY_KIND(silu(x)),
          UNARY_KIND(gelu(x)),
          UNARY_KIND(gelu_tanh(x)),
          UNARY_KIND(softplus(x)),
          UNARY_KIND(clamp(x, -0.9, 1.3)),
          UNARY_KIND(0.7 + (x * 1.3) - 0.2),
          UNARY_KIND(0.4 - (0.9 * (x + 0.6) / 1.7)),
          POSITIVE_KIND(sqrt(x)),
          POSITIVE_KIND(rsqrt(x)),
          POSITIVE_KIND(log(x)),
          POSITIVE_KIND(pow(x, -1.5)),
          POSITIVE_KIND(1.1 / x),
          BINARY_KIND(x + y),
          BINARY_KIND(x - y),
          BINARY_KIND(x * y),
          BINARY_KIND(maximum(x, y)),
          BINARY_KIND(minimum(x, y)),
          BINARY_KIND(swiglu(x, y)),
          BINARY_KIND(where(y < 0.713, x, 0.6)),
          BINARY_KIND(where((x > -0.431) & (y < 0.829), 0.6, x)),
          {"x / y", draw_division},
          {"where", draw_where},
          {"swiglu of halves", draw_swiglu_of_halves},
          {"dropout", draw_dropout}};
}

}  // namespace backreel::testing
