#pragma once

#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "ops/common/chain_rule.h"
#include "ops/common/elementary.h"

namespace backreel::detail {

struct Swiglu {
  DType dtype;

  template <class T>
  struct Apply {
    BACKREEL_HOST_DEVICE T operator()(T gate, T up) const {
      return convert<T>(elementary::silu(widen(gate)) * widen(up));
    }
  };

  void visit(const auto& body) const {
    visit_float(dtype, [&]<class T>() { body(Apply<T>{}); });
  }
};

// Both gradients in one pass, which MapParams with its one output cannot give.
struct SwigluGradientParams {
  // [rows, width], with adjacent columns.
  struct Rows {
    void* data;
    int64_t stride;

    template <class T>
    BACKREEL_HOST_DEVICE T* at(int64_t row, int64_t column) const {
      return static_cast<T*>(data) + (row * stride) + column;
    }
  };

  template <class W>
  struct Gradients {
    W of_gate, of_up;
  };

  DType dtype;
  int64_t rows, width;
  Rows grad_output, gate, up;
  Rows grad_gate, grad_up;  // Either may be `grad_output`.

  template <class W>
  static BACKREEL_HOST_DEVICE Gradients<W> gradients(W dy, W gate, W up) {
    const auto [silu, slope] = elementary::silu_and_slope(gate);
    return {unless_zero(dy, dy * (up * slope)), unless_zero(dy, dy * silu)};
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail
