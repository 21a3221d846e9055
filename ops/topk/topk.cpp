#include <backreel/topk.h>

#include <limits>
#include <optional>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/indexing/gather.h"
#include "ops/topk/topk_params.h"
#include "ops/topk/windows_argument.h"

namespace backreel {
namespace {

using namespace detail;

// The outer stride of the scores viewed as [outer, length, inner], if a kernel can read them in place.
std::optional<int64_t> outer_stride(const Tensor& scores, int axis) {
  const auto [outer, length, inner] = split_at(scores.shape(), axis);
  if (scores.is_contiguous()) return length * inner;
  const auto strides = reshaped_strides(scores.shape(), scores.strides(), {outer, length * inner});
  if (!strides || (*strides)[1] != 1) return std::nullopt;
  return (*strides)[0];
}

// The defaults: the largest scores of the whole axis, unsorted.
TopKParams make_params(const Tensor& readable_scores, int axis, int64_t k, const Tensor& out) {
  const auto [outer, length, inner] = split_at(readable_scores.shape(), axis);
  return {.dtype = readable_scores.dtype(),
          .scores = readable_scores.raw_data(),
          .outer = outer,
          .length = length,
          .inner = inner,
          .outer_stride = outer_stride(readable_scores, axis).value_or(0),
          .k = k,
          .out_dtype = out.dtype(),
          .out = out.raw_data()};
}

}  // namespace

Tensor topk_selector(const Tensor& scores, const Tensor& starts, const Tensor& ends, int64_t k) {
  constexpr Checks check("topk_selector");
  const Span span(check.op());
  check.floating("scores", scores);
  check.rank("scores", scores, 4, "[batch, seq, kv, groups]");
  check.that(k >= 0, "k must be 0 or more, but is ", k);
  check.that(scores.size(2) - 1 <= std::numeric_limits<int32_t>::max(),
             "positions are i32, so kv must be at most 2^31, but scores is ", about(scores));
  const auto [window_starts, window_ends] = WindowsArgument::of(check, "scores", scores, starts, ends);

  const Shape shape{scores.size(0), scores.size(1), scores.size(3), k};
  check.size(shape);
  Tensor out = allocate(shape, i32, scores.device());
  if (out.numel() == 0) return out;
  const Tensor readable_scores = outer_stride(scores, 2) ? scores : dense(scores);
  TopKParams params = make_params(readable_scores, 2, k, out);
  if (running_profilers > 0 && window_starts.is_on_host() && window_ends.is_on_host()) {
    params.starts = window_starts.host_view();
    params.ends = window_ends.host_view();
    int64_t read = 0;
    for (int64_t row = 0; row < params.rows(); ++row) read += params.window(params.row(row)).size();
    touches_only(readable_scores, read);
  }
  params.starts = window_starts.view();
  params.ends = window_ends.view();
  params.k_is_last_axis = true;
  launch(scores.device(), params);
  return out;
}

TopK topk(const Tensor& x, int64_t k, const TopKOptions& options) {
  constexpr Checks check("topk");
  const Span span(check.op());
  check.floating("x", x);
  const int axis = check.axis(options.dim, x);
  check.that(k >= 0 && k <= x.size(axis), "k must be from 0 to ", x.size(axis), " for dim ", options.dim,
             " of ", about(x), ", but is ", k);
  check.that(x.size(axis) <= TopKParams::kMaxLength, "the axis must be shorter than 2^32, but x is ",
             about(x));

  notify_scalars(options.largest, options.sorted);
  const Tensor indices = allocate(with_size(x.shape(), axis, k), i64, x.device());
  const Tensor dense_x = x.contiguous();
  if (indices.numel() > 0) {
    TopKParams params = make_params(dense_x, axis, k, indices);
    params.largest = options.largest;
    params.sorted = options.sorted;
    launch(x.device(), params);
  }
  return {
      .values = tracked_gather(check, dense_x, axis, indices, Indices::distinct_per_element, indices.shape()),
      .indices = indices};
}

}  // namespace backreel
