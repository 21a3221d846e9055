#include <backreel/indexing.h>

#include <algorithm>
#include <utility>

#include "autograd/record_one.h"
#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/indexing/triangle_params.h"

namespace backreel {
namespace {

using namespace detail;

enum class Side { lower, upper };

Tensor triangle(Side side, const Tensor& x, int64_t diagonal) {
  const Checks check(side == Side::lower ? "tril" : "triu");
  const Span span(check.op());
  check.defined("the input", x);
  check.that(x.dim() >= 2, "the input must be [..., rows, columns], but is ", about(x));
  notify_scalars(diagonal);
  Tensor out = allocate_like(x, x.shape());
  if (x.numel() > 0) {
    const Tensor in = dense(x);
    launch(x.device(), TriangleParams{.dtype = x.dtype(),
                                      .in = in.raw_data(),
                                      .out = out.raw_data(),
                                      .matrices = x.numel() / (x.size(-2) * x.size(-1)),
                                      .rows = x.size(-2),
                                      .columns = x.size(-1),
                                      .is_lower = side == Side::lower,
                                      .diagonal = std::clamp(diagonal, -x.size(-2), x.size(-1))});
  }
  const auto backward = [side, diagonal](const BackwardContext& context) -> Tensors {
    return {triangle(side, context.grad(), diagonal)};
  };
  return record_one(check.op(), {x}, std::move(out), {}, backward);
}

}  // namespace

Tensor tril(const Tensor& x, int64_t diagonal) { return triangle(Side::lower, x, diagonal); }
Tensor triu(const Tensor& x, int64_t diagonal) { return triangle(Side::upper, x, diagonal); }

}  // namespace backreel
