#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/indexing.h>

#include <utility>

#include "core/profiler/span.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/indexing/gather.h"

namespace backreel {

using namespace detail;

Tensor index_select(const Tensor& x, int dim, const Tensor& index) {
  constexpr Checks check("index_select");
  const Span span(check.op());
  const int axis = check.axis(dim, x);
  check.that(index.defined() && index.dim() <= 1, "the index must be 1-D, but is ", about(index));
  return tracked_gather(check, x, axis, index, Indices::per_slice, with_size(x.shape(), axis, index.numel()));
}

Tensor embedding(const Tensor& ids, const Tensor& table) {
  constexpr Checks check("embedding");
  const Span span(check.op());
  check.defined("ids", ids);
  check.that(!is_floating_point(ids.dtype()), "ids must be i32 or i64, but are ", about(ids),
             "; the order is (ids, table)");
  check.rank("the table", table, 2, "[entries, width]");
  return tracked_gather(check, table, 0, ids, Indices::per_slice,
                        with_axis(ids.shape(), ids.dim(), table.size(1)));
}

Tensor gather(const Tensor& x, int dim, const Tensor& index) {
  constexpr Checks check("gather");
  const Span span(check.op());
  const int axis = check.axis(dim, x);
  check.that(index.defined() && index.dim() == x.dim(),
             "the index must have as many axes as x, but they are ", about(index), " and ", about(x));
  Tensor covered = x;
  for (int other = 0; other < x.dim(); ++other) {
    if (other == axis || index.size(other) == x.size(other)) continue;
    check.that(index.size(other) < x.size(other), "the index may exceed x only along dim ", dim,
               ", but they are ", about(index), " and ", about(x));
    covered = covered.slice(other, 0, index.size(other));
  }
  return tracked_gather(check, covered, axis, index, Indices::per_element, index.shape());
}

Tensor index_add(const Tensor& x, int dim, const Tensor& index, const Tensor& source) {
  static constexpr Checks check("index_add");
  const Span span(check.op());
  check.numeric("x", x);
  check.alike("x", x, "source", source);
  const int axis = check.axis(dim, x);
  check.rank("the index", index, 1, "1-D");
  const Shape slices = with_size(x.shape(), axis, index.numel());
  check.that(source.shape() == slices, "source must be ", slices, " for ", about(x), " and ", index.numel(),
             " indices, but is ", about(source));

  const DType wide = is_integer(x.dtype()) ? i64 : wide_dtype(x.dtype());
  const Tensor terms = wide == i64 ? dense(source, i64) : source;
  const Tensor sums =
      scatter_add(check, filled(x.shape(), wide, x.device(), 0), terms, axis, index, Indices::per_slice);
  Tensor out = x.detach().to(wide) + sums;
  if (wide != x.dtype()) {
    const Tensor unrounded = std::exchange(out, allocate_like(x, x.shape()));
    wrap_into(out, unrounded);
  }
  const auto backward = [axis, slices](const BackwardContext& context) -> Tensors {
    if (!context.needs(1)) return {context.grad(), {}};
    return {context.grad(),
            gather_along(check, context.grad(), axis, context.saved(0), Indices::per_slice, slices)};
  };
  return record(check.op(),
                {.inputs = {x, source}, .outputs = {out}, .saved = {index}, .backward = backward})[0];
}

Tensor bincount(const Tensor& x, int64_t length, const Tensor& weights) {
  static constexpr Checks check("bincount");
  const Span span(check.op());
  check.that(x.defined() && is_integer(x.dtype()), "x must hold integers, but is ", about(x));
  check.that(length >= 0, "length must be 0 or more, but is ", length);
  check.size({length});
  if (weights.defined()) {
    check.numeric("weights", weights);
    check.that(weights.shape() == x.shape(), "weights must have the shape of x, but they are ",
               about(weights), " and ", about(x));
  }
  const Tensor bins = x.dtype() == i64 ? x : x.to(i32);
  const Tensor terms = weights.defined() ? weights : filled(x.shape(), i64, x.device(), 1);
  // A bin may have millions of terms, more than f32 can count.
  const DType wide = is_integer(terms.dtype()) ? i64 : f64;
  Tensor sums = scatter_add(check, filled({length}, wide, terms.device(), 0), dense(terms, wide), 0, bins,
                            Indices::per_slice);
  if (wide == i64) return sums;
  const auto backward = [](const BackwardContext& context) -> Tensors {
    return {gather_along(check, context.grad(), 0, context.saved(0), Indices::per_slice, context.shape(0))};
  };
  const Tensor out = sums.to(weights.dtype());
  return record(check.op(),
                {.inputs = {weights}, .outputs = {out}, .saved = {bins}, .backward = backward})[0];
}

}  // namespace backreel
