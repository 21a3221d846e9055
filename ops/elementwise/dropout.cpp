#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/random.h>

#include <cmath>
#include <limits>

#include "autograd/accumulated_grad.h"
#include "autograd/record_one.h"
#include "core/profiler/span.h"
#include "core/tensor/apply.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/elementwise/dropout_params.h"

namespace backreel {
namespace {

using namespace detail;

Tensor dropped(const Tensor& x, double p, const Tensor& key, Tensor out) {
  const Tensor in = dense(x);
  for_each_index(x.device(), divide_up(x.numel(), Dropout::kBlockSize),
                 Dropout{.dtype = x.dtype(),
                         .in = in.raw_data(),
                         .out = out.raw_data(),
                         .elements = x.numel(),
                         .key = static_cast<const int64_t*>(key.raw_data()),
                         .threshold = static_cast<uint64_t>(std::llround(p * 0x1p32)),
                         .scale = p < 1 ? 1 / (1 - p) : 0});
  return out;
}

}  // namespace

// The mask is a function of one random key, so backward needs only that. Drawing it as a tensor gives each
// replay of a graph a new one, and a recomputation the same.
Tensor dropout(const Tensor& x, double p) {
  constexpr Checks check("dropout");
  const Span span(check.op());
  check.floating("the input", x);
  check.that(p >= 0 && p <= 1, "p must be from 0 to 1, but is ", p);
  notify_scalars(p);
  if (p == 0) return x;

  const Tensor key = randint(0, std::numeric_limits<int64_t>::max(), {}, {.device = x.device()});
  const auto backward = [p](const BackwardContext& context) -> Tensors {
    return {dropped(context.grad(), p, context.saved(0), reuse_or_allocate(context.grad()))};
  };
  return record_one(check.op(), {x}, dropped(x, p, key, allocate_like(x, x.shape())), {key}, backward);
}

}  // namespace backreel
