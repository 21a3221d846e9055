#include <backreel/creation.h>
#include <backreel/elementwise.h>
#include <backreel/indexing.h>

#include <algorithm>

#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/storage_observer.h"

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
  if (x.numel() == 0) return x.clone();

  const int64_t first = std::clamp(diagonal, -x.size(-2), x.size(-1));
  const Tensor columns = arange(x.size(-1), {.device = x.device()});
  const Tensor on_diagonal = arange(first, first + x.size(-2), {.device = x.device()}).unsqueeze(1);
  return where(side == Side::lower ? columns <= on_diagonal : columns >= on_diagonal, x, 0);
}

}  // namespace

Tensor tril(const Tensor& x, int64_t diagonal) { return triangle(Side::lower, x, diagonal); }
Tensor triu(const Tensor& x, int64_t diagonal) { return triangle(Side::upper, x, diagonal); }

}  // namespace backreel
