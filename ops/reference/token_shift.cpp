#include <backreel/reference.h>

#include "ops/reference/boundaries.h"
#include "ops/reference/host_values.h"

namespace backreel::reference {
namespace {

// A [sequences, D] copy of a cache or its gradient, with zeros for an undefined one.
HostMatrix row_per_sequence(const Checks& check, const Tensor& cache, int64_t sequences, int64_t width) {
  const Shape shape{sequences, width};
  if (!cache.defined()) return HostMatrix::zeros(shape);
  check.that(cache.shape() == shape || cache.shape() == Shape{sequences, 1, width}, "the cache must be ",
             shape, ", but is ", about(cache));
  return HostMatrix(cache.detach().reshape(shape).clone());
}

}  // namespace

Shifted token_shift(const Tensor& x, const ShiftOptions& options) {
  constexpr Checks check("reference::token_shift");
  check.rank("the tokens", x, 3, "[B, T, D]");
  const std::vector<int64_t> boundaries = boundaries_of(check, x, options.cu_seqlens);
  const int64_t sequences = std::ssize(boundaries) - 1;
  const HostMatrix tokens(x);
  const HostMatrix y = HostMatrix::zeros(x.shape());
  const HostMatrix cache = row_per_sequence(check, options.cache, sequences, x.size(2));
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    auto previous = cache.matrix().row(sequence);
    for (int64_t t = boundaries[sequence]; t < boundaries[sequence + 1]; ++t) {
      y.matrix().row(t) = previous - tokens.matrix().row(t);
      previous = tokens.matrix().row(t);
    }
  }
  return {.y = y.tensor(), .cache = cache.tensor()};
}

// Token t appears in y[t] with a minus, and with a plus in y[t + 1] or, if it is last, in the new cache.
ShiftGrads token_shift_backward(const Tensor& dy, const Tensor& dcache_out, const Tensor& cu_seqlens) {
  constexpr Checks check("reference::token_shift_backward");
  check.rank("the tokens", dy, 3, "[B, T, D]");
  const std::vector<int64_t> boundaries = boundaries_of(check, dy, cu_seqlens);
  const int64_t sequences = std::ssize(boundaries) - 1;
  const HostMatrix grads(dy);
  const HostMatrix dx = HostMatrix::zeros(dy.shape());
  const HostMatrix dcache = row_per_sequence(check, dcache_out, sequences, dy.size(2));
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    auto from_later = dcache.matrix().row(sequence);
    for (int64_t t = boundaries[sequence + 1] - 1; t >= boundaries[sequence]; --t) {
      dx.matrix().row(t) = from_later - grads.matrix().row(t);
      from_later = grads.matrix().row(t);
    }
  }
  return {.dx = dx.tensor(), .dcache = dcache.tensor()};
}

}  // namespace backreel::reference
