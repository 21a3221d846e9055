#pragma once

#include <backreel/tensor.h>

#include <array>
#include <span>

#include "core/kernels/for_each_params.h"
#include "core/kernels/map_params.h"
#include "core/runtime/backends.h"

namespace backreel::detail {

// The first tensor is the output, and the others must broadcast to its shape.
Operands coalesce_operands(std::span<const Tensor* const> tensors);

// Writes functor(inputs...) to every position of `out`. All are on one device.
template <class Functor, class... Inputs>
void map_into(const Tensor& out, const Functor& functor, const Inputs&... inputs) {
  static_assert(sizeof...(Inputs) < Operands::kMaxCount);
  if (out.numel() == 0) return;
  launch(out.device(), MapParams<Functor>{functor, coalesce_operands(std::array{&out, &inputs...})});
}

template <class Functor>
void for_each_index(Device device, int64_t count, const Functor& functor) {
  if (count > 0) launch(device, ForEachParams<Functor>{functor, count});
}

}  // namespace backreel::detail
