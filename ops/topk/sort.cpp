#include <backreel/sort.h>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/indexing/gather.h"
#include "ops/topk/sort_params.h"

namespace backreel {
namespace {

using namespace detail;

Tensor order_of(const Checks& check, const Tensor& x, const SortOptions& options) {
  check.numeric("x", x);
  const int axis = check.axis(options.dim, x);
  notify_scalars(options.descending);
  const Tensor rows = dense(x.detach().transpose(axis, -1));
  const Tensor indices = allocate(rows.shape(), i64, x.device());
  if (x.numel() > 0) {
    launch(x.device(), SortParams{.dtype = x.dtype(),
                                  .values = rows.raw_data(),
                                  .rows = x.numel() / x.size(axis),
                                  .length = x.size(axis),
                                  .descending = options.descending,
                                  .indices = indices.data<int64_t>()});
  }
  return dense(indices.transpose(axis, -1));
}

}  // namespace

Tensor argsort(const Tensor& x, const SortOptions& options) {
  constexpr Checks check("argsort");
  const Span span(check.op());
  return order_of(check, x, options);
}

Sorted sort(const Tensor& x, const SortOptions& options) {
  constexpr Checks check("sort");
  const Span span(check.op());
  const Tensor indices = order_of(check, x, options);
  const int axis = check.axis(options.dim, x);
  return {.values = tracked_gather(check, x, axis, indices, Indices::distinct_per_element, x.shape()),
          .indices = indices};
}

}  // namespace backreel
