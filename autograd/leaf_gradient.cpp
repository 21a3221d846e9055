#include "autograd/leaf_gradient.h"

#include <utility>

#include "autograd/accumulated_grad.h"
#include "core/kernels/copy.h"
#include "core/tensor/apply.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"

namespace backreel::detail {

void LeafGradient::add(Tensor term, DType dtype) {
  const bool in_f32 = is_16_bit_float(dtype) && (accumulates_in_f32() || term.dtype() == f32);
  if (in_f32) widen();
  const DType accumulation_dtype = in_f32 ? f32 : dtype;
  Tensor& sum = in_f32 ? f32_sum : visible;
  if (sum.defined()) {
    accumulate(sum, std::move(term), accumulation_dtype);
    has_two_terms = is_16_bit_float(accumulation_dtype);
  } else {
    sum = term.dtype() == accumulation_dtype && is_reusable(term)
              ? std::move(term)
              : copy_of(term, accumulation_dtype, term.device());
  }
}

const Tensor& LeafGradient::read(DType dtype) {
  if (!visible.defined() && f32_sum.defined()) visible = copy_of(f32_sum, dtype, f32_sum.device());
  return visible;
}

void LeafGradient::widen() {
  if (!visible.defined()) return;
  if (f32_sum.defined()) {
    Tensor refreshed = reuse_or_allocate(f32_sum);
    map_into(refreshed, UpdateWideSum{UpdateWideSum::By::refreshing, visible.dtype()}, f32_sum, visible);
    *this = {.f32_sum = std::move(refreshed)};
  } else {
    *this = {.f32_sum = copy_of(visible, f32, visible.device())};
  }
}

}  // namespace backreel::detail
