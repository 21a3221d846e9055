#include "ops/gemm/gemm.h"

#include <utility>

#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/gemm/matmul_params.h"
#include "ops/gemm/matrix_operand.h"

namespace backreel::detail {

void gemm_into(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& addend) {
  if (a.numel() == 0 || b.numel() == 0) {
    if (!addend.defined()) return fill(out, 0);
    if (addend.raw_data() != out.raw_data()) copy_into(out, addend);
    return;
  }
  const MatrixOperand left(a);
  const MatrixOperand right(b);
  launch(a.device(), MatmulParams{.dtype = a.dtype(),
                                  .out_dtype = out.dtype(),
                                  .a = left.view(),
                                  .b = right.view(),
                                  .addend = data_or_null(addend),
                                  .out = out.raw_data(),
                                  .batch = a.dim() == 3 ? a.size(0) : 1,
                                  .m = a.size(-2),
                                  .n = b.size(-1),
                                  .k = a.size(-1)});
}

Tensor transposed(const Tensor& matrices) {
  const auto swapped = [](Shape entries) {
    std::swap(entries[entries.size() - 2], entries[entries.size() - 1]);
    return entries;
  };
  return view_of(matrices, swapped(matrices.shape()), swapped(matrices.strides()));
}

}  // namespace backreel::detail
