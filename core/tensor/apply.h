#pragma once

#include <backreel/tensor.h>

#include <array>
#include <span>

#include "core/kernels/for_each_params.h"
#include "core/kernels/map_params.h"
#include "core/runtime/backends.h"

namespace backreel::detail {

// The first tensor is the output, and the others must broadcast to its shape.
Operands line_up(std::span<const Tensor* const> tensors);

// Writes family(inputs...) to every position of `out`. All are on one device.
template <class Family, class... Inputs>
void map_into(const Tensor& out, const Family& family, const Inputs&... inputs) {
  static_assert(sizeof...(Inputs) < Operands::kMaxCount);
  if (out.numel() == 0) return;
  launch(out.device(), MapParams<Family>{family, line_up(std::array{&out, &inputs...})});
}

template <class Family>
void for_each_index(Device device, int64_t count, const Family& family) {
  if (count > 0) launch(device, ForEachParams<Family>{family, count});
}

}  // namespace backreel::detail
