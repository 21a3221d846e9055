#pragma once

#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"

namespace backreel::detail {

// out[i] = start + i * step, exact for every i64.
struct Arange {
  DType dtype;
  void* out;
  int64_t start, step;

  template <class T>
  struct Function;
  void visit(const auto& body) const {
    visit_number(dtype, [&]<class T>() { body(Function<T>{*this}); });
  }
};

template <class T>
struct Arange::Function : Arange {
  BACKREEL_HOST_DEVICE void operator()(int64_t i) const {
    // Unsigned, because the product alone may overflow where the sum does not.
    const uint64_t value =
        static_cast<uint64_t>(start) + (static_cast<uint64_t>(i) * static_cast<uint64_t>(step));
    static_cast<T*>(out)[i] = convert<T>(static_cast<int64_t>(value));
  }
};

struct Linspace {
  DType dtype;
  void* out;
  double first, last;
  int64_t intervals;

  template <class T>
  struct Function;
  void visit(const auto& body) const {
    visit_float(dtype, [&]<class T>() { body(Function<T>{*this}); });
  }
};

template <class T>
struct Linspace::Function : Linspace {
  BACKREEL_HOST_DEVICE void operator()(int64_t i) const {
    // Counting from the nearer end makes both ends exact.
    const double step = (last - first) / static_cast<double>(intervals);
    const double value = 2 * i <= intervals ? first + (step * static_cast<double>(i))
                                            : last - (step * static_cast<double>(intervals - i));
    static_cast<T*>(out)[i] = convert<T>(value);
  }
};

}  // namespace backreel::detail
