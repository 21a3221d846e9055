#include <backreel/reference.h>

#include "tools/check/commands.h"
#include "tools/check/verdict.h"

namespace checker {
namespace {

// Some keep a cache as [sequences, 1, D].
Tensor as_rows(const Tensor& cache) { return cache.defined() && cache.dim() == 3 ? cache.squeeze(1) : cache; }

}  // namespace

const Op kTokenShift{"token_shift",
                     {"x"},
                     {"cu_seqlens", "cache", "dy", "dcache_out"},
                     {{"y"},
                      {"cache_out"},
                      {"dx", {Op::AnyOf{"dy", "dcache_out"}}},
                      {"dcache", {Op::AnyOf{"dy", "dcache_out"}}}}};

// Each value is one subtraction, which has no terms to cancel, so it needs no scale but its own.
bool check_token_shift(const Flags& flags, std::ostream& out) {
  const Case given(kTokenShift, flags);
  const Tensor x = given.floats("x");
  const br::Shifted expected =
      br::reference::token_shift(x, {.cu_seqlens = given["cu_seqlens"], .cache = given["cache"]});

  Verdict verdict(flags, given);
  verdict.add_computed("y", given["y"], expected.y);
  verdict.add_exact("cache_out", as_rows(given["cache_out"]), expected.cache);
  if (given.has("dx") || given.has("dcache")) {
    const Tensor dy = given.has("dy") ? given.floats("dy") : br::zeros_like(x);
    kChecks.that(dy.shape() == x.shape(), "dy must have the shape of x, ", x.shape(), ", but is ", about(dy));
    const auto [dx, dcache] =
        br::reference::token_shift_backward(dy, given["dcache_out"], given["cu_seqlens"]);
    verdict.add_computed("dx", given["dx"], dx);
    verdict.add_computed("dcache", as_rows(given["dcache"]), dcache);
  }
  return verdict.print(out);
}

}  // namespace checker
