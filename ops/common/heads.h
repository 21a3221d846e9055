#pragma once

#include <cstdint>

#include "core/kernels/host_device.h"

namespace backreel::detail {

// [batch, tokens, heads, width], with a contiguous last axis.
struct Heads {
  void* data;
  int64_t batch_stride, token_stride, head_stride;

  // Of a Tensor. An axis of size 1 may have any stride, and kernels form the addresses of a tile's padding
  // too.
  static Heads of(const auto& x) {
    const auto stride = [&](int axis) { return x.size(axis) > 1 ? x.strides()[axis] : 0; };
    return {x.raw_data(), stride(0), stride(1), stride(2)};
  }

  template <class T>
  BACKREEL_HOST_DEVICE T* at(int64_t batch, int64_t token, int64_t head) const {
    return static_cast<T*>(data) + (batch * batch_stride) + (token * token_stride) + (head * head_stride);
  }
};

}  // namespace backreel::detail
