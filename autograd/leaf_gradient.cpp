#include "autograd/leaf_gradient.h"

#include <utility>

#include "autograd/accumulated_grad.h"
#include "core/kernels/copy.h"
#include "core/tensor/apply.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"

namespace backreel::detail {

void LeafGradient::add(Tensor term, DType dtype) {
  const bool is_wide = is_16_bit_float(dtype) && (is_long_sum() || term.dtype() == f32);
  if (is_wide) widen();
  const DType accumulation_dtype = is_wide ? f32 : dtype;
  Tensor& sum = is_wide ? wide : shown;
  if (sum.defined()) {
    accumulate(sum, std::move(term), accumulation_dtype);
    has_two_terms = is_16_bit_float(accumulation_dtype);
  } else {
    sum = term.dtype() == accumulation_dtype && is_spare(term)
              ? std::move(term)
              : copy_of(term, accumulation_dtype, term.device());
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
