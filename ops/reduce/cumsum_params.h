#pragma once

#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"

namespace backreel::detail {

// Running sums along the middle axis of a dense [outer, length, inner], which is not empty.
struct CumsumParams {
  DType dtype;  // A float, or i64.
  int64_t outer, length, inner;
  bool reversed;  // From the last position to the first.
  const void* in;
  void* out;  // May be `in`.

  template <class T>
  using Total = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

  void visit(const auto& body) const { visit_among<float, BFloat16, Half, double, int64_t>(dtype, body); }

  // Of the element that is added at this step.
  BACKREEL_HOST_DEVICE int64_t offset(int64_t slab, int64_t step, int64_t column) const {
    return (((slab * length) + (reversed ? length - 1 - step : step)) * inner) + column;
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
