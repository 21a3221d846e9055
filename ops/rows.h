#pragma once

#include <backreel/tensor.h>

#include "backends.h"
#include "row_kernel.h"

namespace backreel::detail {

// Runs a row kernel over the last axis of a tensor.
template <class Family>
void for_each_row(const Tensor& tensor, const Family& family) {
  if (tensor.numel() == 0) return;
  const int64_t width = tensor.size(-1);
  launch(tensor.device(), RowKernel<Family>{family, tensor.numel() / width, width});
}

}  // namespace backreel::detail
