#pragma once

#include <backreel/nn.h>
#include <backreel/reductions.h>

#include "core/tensor/copy.h"
#include "ops/common/index_argument.h"
#include "ops/elementwise/scaled_gradient.h"
#include "ops/nn/cross_entropy_params.h"

// What the losses share: their targets, and the reduction of their terms.
namespace backreel::detail {

inline Targets bounded_targets(const IndexArgument& targets, int64_t classes) {
  return targets.bounded<Targets>(classes, "targets must be from 0 to {}, but targets[{}] is {}");
}

// A total soon overflows f16, and bf16 is too coarse to show a loss falling.
inline DType loss_dtype(DType input, const LossOptions& options) {
  return options.reduction == Reduction::none ? input : wide_dtype(input);
}

struct ReducedTerms {
  Tensor loss;
  Tensor count;   // What a mean was divided by, in f64. Undefined for the other reductions.
  Tensor totals;  // The sums of the terms' two columns, of which the count is the second.
};

// For the terms that CrossEntropy writes. Not recorded.
inline ReducedTerms reduce_terms(const Tensor& terms, DType input, const LossOptions& options) {
  const Tensor totals = options.reduction == Reduction::none ? terms : sum(terms, 0);
  const Tensor count = options.reduction == Reduction::mean ? totals.select(0, 1) : Tensor{};
  const Tensor total = totals.select(-1, 0);
  // Where no row counts the total is zero, and this division keeps it so.
  const Tensor reduced = count.defined() ? scaled_gradient(total, ScaleGradient::By::divisor, count) : total;
  return {dense(reduced, loss_dtype(input, options)), count, totals};
}

}  // namespace backreel::detail
