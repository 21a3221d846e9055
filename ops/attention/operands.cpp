#include "ops/attention/operands.h"

#include <backreel/elementwise.h>
#include <backreel/reductions.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/tensor/layout.h"
#include "core/tensor/storage_observer.h"
#include "core/tensor/tensor_impl.h"

namespace backreel::detail {

void check_operands(const Checks& check, const Tensor& q, const Tensor& k, const Tensor& v) {
  check.floating("q", q);
  check.alike("q", q, "k", k);
  check.alike("q", q, "v", v);
  check.rank("q", q, 4, "[B, T, H, D]");
  check.rank("k", k, 4, "[B, S, G, D]");
  check.rank("v", v, 4, "[B, S, G, Dv]");
  check.that(k.size(0) == q.size(0) && k.size(3) == q.size(3),
             "q must be [B, T, H, D] and k [B, S, G, D], but they are ", about(q), " and ", about(k));
  check.that(without_axis(v.shape(), 3) == without_axis(k.shape(), 3),
             "k must be [B, S, G, D] and v [B, S, G, Dv], but they are ", about(k), " and ", about(v));
  check.that(k.size(2) > 0 ? q.size(2) % k.size(2) == 0 : q.size(2) == 0,
             "G must divide H, but q [B, T, H, D] is ", about(q), " and k [B, S, G, D] is ", about(k));
}

ScoreOperands with_positive_scale(const Checks& check, const Tensor& q, const Tensor& k,
                                  std::optional<double> given_scale) {
  const double scale = given_scale.value_or(1 / std::sqrt(std::max<int64_t>(q.size(3), 1)));
  constexpr double kMinScale = std::numeric_limits<float>::min();
  check.that(scale == 0 || (std::abs(scale) >= kMinScale && std::abs(scale) <= 1 / kMinScale),
             "scale must be 0, or from 2^-126 to 2^126 in magnitude, but is ", scale);
  notify_scalars(scale);

  const double positive = scale == 0 ? 1 : std::abs(scale);
  if (q.size(3) == 0) return {sum(q, 3, true), sum(k, 3, true), positive};  // Every score is 0.
  // Kernels take the max of the unscaled scores, so the scale's sign goes into q.
  return {scale > 0 ? q : q * (scale / positive), k, positive};
}

Tensors with_given_scale(Tensors grads, const Tensor& q, const Tensor& k, std::optional<double> given_scale) {
  const double scale = given_scale.value_or(1);
  if (q.size(3) == 0) {
    if (grads[0].defined()) grads[0] = allocate_like(q, q.shape());
    if (grads[1].defined()) grads[1] = allocate_like(k, k.shape());
  } else if (scale <= 0 && grads[0].defined()) {
    grads[0] = grads[0] * (scale < 0 ? -1 : 0);
  }
  return grads;
}

void check_results(const Checks& check, const Tensor& q, const Tensor& v, const Tensor& dy, const Tensor& y) {
  const Shape shape = with_size(q.shape(), 3, v.size(3));
  check.like("dy", dy, shape, q.dtype(), q.device());
  check.like("y", y, shape, q.dtype(), q.device());
}

}  // namespace backreel::detail
