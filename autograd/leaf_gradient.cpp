#include "leaf_gradient.h"

#include <utility>

#include "apply.h"
#include "checks.h"
#include "copy.h"
#include "copy_kernel.h"
#include "sum_so_far.h"

namespace backreel::detail {

void LeafGradient::add(Tensor term, DType dtype) {
  const bool is_wide = is_16_bit_float(dtype) && (is_long_sum() || term.dtype() == f32);
  if (is_wide) widen();
  const DType sum_dtype = is_wide ? f32 : dtype;
  Tensor& sum = is_wide ? wide : shown;
  if (sum.defined()) {
    accumulate(sum, std::move(term), sum_dtype);
    has_two_terms = is_16_bit_float(sum_dtype);
  } else {
    sum = term.dtype() == sum_dtype && is_spare(term) ? std::move(term)
                                                      : copy_of(term, sum_dtype, term.device());
  }
}

const Tensor& LeafGradient::show(DType dtype) {
  if (!shown.defined() && wide.defined()) shown = copy_of(wide, dtype, wide.device());
  return shown;
}

void LeafGradient::widen() {
  if (!shown.defined()) return;
  if (wide.defined()) {
    Tensor refreshed = spare_or_new(wide);
    map_into(refreshed, UpdateWideSum{UpdateWideSum::By::refreshing, shown.dtype()}, wide, shown);
    *this = {.wide = std::move(refreshed)};
  } else {
    *this = {.wide = copy_of(shown, f32, shown.device())};
  }
}

}  // namespace backreel::detail
