#include <backreel/kv_cache.h>

#include "autograd/grad_mode.h"
#include "autograd/in_place.h"
#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/attention/kv_cache_params.h"
#include "ops/common/index_argument.h"

namespace backreel {
namespace {

using namespace detail;

AppendToCacheParams::Operand operand_of(const Tensor& x) {
  const Shape& strides = x.strides();
  return {x.raw_data(), {strides[0], strides[1], strides[2], strides[3]}};
}

}  // namespace

void append_to_cache(const Tensor& cache, const Tensor& x, const Tensor& lengths) {
  constexpr Checks check("append_to_cache");
  const Span span(check.op());
  check_writable(check, cache);
  check.floating("the cache", cache);
  check.rank("the cache", cache, 4, "[B, S, G, D]");
  check.alike("the cache", cache, "x", x);
  check.that(!is_tracked(x),
             "a write in place is not recorded, so x must be untracked. Use NoGrad or detach()");
  check.that(
      x.dim() == 4 && with_size(x.shape(), 1, cache.size(1)) == cache.shape() && x.size(1) <= cache.size(1),
      "the cache must be [B, S, G, D] and x [B, T, G, D] with T up to S, but they are ", about(cache),
      " and ", about(x));
  check.that(lengths.defined() && lengths.shape() == Shape{x.size(0)}, "lengths must be [B] for x ", about(x),
             ", but are ", about(lengths));
  const IndexArgument argument(check, "lengths", lengths, cache.device());
  const BoundedIndices starts = argument.bounded(
      cache.size(1) - x.size(1) + 1, "x fits the cache after a length from 0 to {}, but lengths[{}] is {}");
  if (x.numel() == 0) return;

  const Tensor source = may_overlap(cache, x) ? copy_of(x) : x;
  mark_written(cache);
  touches_only(cache, x.numel());
  launch(cache.device(), AppendToCacheParams{.dtype = x.dtype(),
                                             .cache = operand_of(cache),
                                             .x = operand_of(source),
                                             .batch = x.size(0),
                                             .tokens = x.size(1),
                                             .groups = x.size(2),
                                             .width = x.size(3),
                                             .lengths = starts});
}

}  // namespace backreel
