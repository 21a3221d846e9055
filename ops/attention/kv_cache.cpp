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

constexpr Checks check("append_to_cache");

CacheAppend::Operand operand_of(const Tensor& x) {
  const Shape& strides = x.strides();
  return {x.raw_data(), {strides[0], strides[1], strides[2], strides[3]}};
}

void check_arguments(const Tensor& cache, const char* role, const Tensor& x, const Tensor& lengths) {
  check_writable(check, cache);
  check.floating("the cache", cache);
  check.rank("the cache", cache, 4, "[B, S, G, D]");
  check.alike("the cache", cache, role, x);
  check.that(!is_tracked(x), "a write in place is not recorded, so ", role,
             " must be untracked. Use NoGrad or detach()");
  check.that(
      x.dim() == 4 && with_size(x.shape(), 1, cache.size(1)) == cache.shape() && x.size(1) <= cache.size(1),
      "the cache must be [B, S, G, D] and ", role, " [B, T, G, D] with T up to S, but they are ",
      about(cache), " and ", about(x));
  check.that(lengths.defined() && lengths.shape() == Shape{x.size(0)}, "lengths must be [B] for ", role, " ",
             about(x), ", but are ", about(lengths));
}

BoundedIndices starts_of(const IndexArgument& lengths, const Tensor& cache, const Tensor& x) {
  return lengths.bounded(cache.size(1) - x.size(1) + 1,
                         "the new tokens fit the cache after a length from 0 to {}, but lengths[{}] is {}");
}

CacheAppend prepare(const Tensor& cache, const Tensor& x, const BoundedIndices& starts) {
  if (x.numel() == 0) return {};
  mark_written(cache);
  touches_only(cache, x.numel());
  return {.cache = operand_of(cache),
          .x = operand_of(x),
          .batch = x.size(0),
          .tokens = x.size(1),
          .groups = x.size(2),
          .width = x.size(3),
          .lengths = starts};
}

}  // namespace

void append_to_cache(const Tensor& cache, const Tensor& x, const Tensor& lengths) {
  const Span span(check.op());
  check_arguments(cache, "x", x, lengths);
  const IndexArgument argument(check, "lengths", lengths, cache.device());
  const BoundedIndices starts = starts_of(argument, cache, x);
  const Tensor source = may_overlap(cache, x) ? copy_of(x) : x;
  launch(cache.device(), AppendToCacheParams{x.dtype(), {prepare(cache, source, starts)}});
}

void append_to_cache(const Tensor& key_cache, const Tensor& value_cache, const Tensor& k, const Tensor& v,
                     const Tensor& lengths) {
  const Span span(check.op());
  check_arguments(key_cache, "k", k, lengths);
  check_arguments(value_cache, "v", v, lengths);
  check.alike("k", k, "v", v);
  check.that(k.size(1) == v.size(1) && key_cache.size(1) == value_cache.size(1),
             "k and v must have one T and their caches one S, but they are ", about(k), " and ", about(v),
             ", in ", about(key_cache), " and ", about(value_cache));
  const IndexArgument argument(check, "lengths", lengths, k.device());
  const BoundedIndices starts = starts_of(argument, key_cache, k);
  const auto apart = [&](const Tensor& x) {
    return may_overlap(key_cache, x) || may_overlap(value_cache, x) ? copy_of(x) : x;
  };
  const Tensor keys = apart(k);
  const Tensor values = apart(v);
  const CacheAppend first = prepare(key_cache, keys, starts);
  const CacheAppend second = prepare(value_cache, values, starts);
  if (!may_overlap(key_cache, value_cache)) {
    return launch(k.device(), AppendToCacheParams{k.dtype(), {first, second}});
  }
  launch(k.device(), AppendToCacheParams{k.dtype(), {first}});
  launch(k.device(), AppendToCacheParams{k.dtype(), {second}});
}

}  // namespace backreel
