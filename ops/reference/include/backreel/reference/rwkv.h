#pragma once

#include <backreel/rwkv.h>
#include <backreel/tensor.h>

namespace backreel::reference {

/// As backreel::rwkv7.
Rwkv7 rwkv7(const Tensor& r, const Tensor& w, const Tensor& k, const Tensor& v, const Tensor& a,
            const Tensor& b, const Rwkv7Options& options = {});

/// What rwkv7_backward() returns.
struct Rwkv7Grads {
  /// @{ The gradients of the six inputs, and of the state before each sequence, whether or not one was given.
  Tensor dr, dw, dk, dv, da, db, dstate;
  /// @}
};
/// The backward of rwkv7(). `dy` and `dstate_out` are the gradients of its results; undefined stands for
/// zeros.
Rwkv7Grads rwkv7_backward(const Tensor& dy, const Tensor& dstate_out, const Tensor& r, const Tensor& w,
                          const Tensor& k, const Tensor& v, const Tensor& a, const Tensor& b,
                          const Rwkv7Options& options = {});

}  // namespace backreel::reference
