#pragma once

#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"

namespace backreel::detail {

// Reduces the middle axis of a dense [outer, length, inner], in an order that depends on the shape alone.
// `functor.visit(body)` calls `body` with a reducer, which has a State and
//   identity(), load(offset, position along the axis), merge(a, b) and store(output index, state).
template <class Functor>
struct ReduceParams {
  Functor functor;
  int64_t outer, length, inner;

  void run(Cpu) const;
  void run(Gpu) const;
};

// For the few stores at the end of a sum, which are not worth a kernel for each dtype.
template <class Value>
BACKREEL_HOST_DEVICE void store_float(DType dtype, void* out, int64_t index, Value value) {
  if (dtype == f16) static_cast<Half*>(out)[index] = convert<Half>(value);
  if (dtype == bf16) static_cast<BFloat16*>(out)[index] = convert<BFloat16>(value);
  if (dtype == f32) static_cast<float*>(out)[index] = convert<float>(value);
  if (dtype == f64) static_cast<double*>(out)[index] = convert<double>(value);
}

// Floats are summed in f64, divided, and rounded once. Integers and booleans are summed into i64.
struct Sum {
  DType dtype;
  const void* in;
  DType out_dtype;  // For floats, any float.
  void* out;
  double divisor = 1;

  template <class T>
  struct Reducer;
  void visit(const auto& body) const {
    const auto on_type = [&]<class T>() { body(Reducer<T>{*this}); };
    dtype == boolean ? visit_among<bool>(dtype, on_type) : visit_number(dtype, on_type);
  }
};

template <class T>
struct Sum::Reducer : Sum {
  using State = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

  static BACKREEL_HOST_DEVICE State identity() { return 0; }
  BACKREEL_HOST_DEVICE State load(int64_t offset, int64_t /*position*/) const {
    return widen(static_cast<const T*>(in)[offset]);
  }
  static BACKREEL_HOST_DEVICE State merge(State a, State b) { return a + b; }
  BACKREEL_HOST_DEVICE void store(int64_t index, State total) const {
    if constexpr (std::is_integral_v<T>) {
      static_cast<int64_t*>(out)[index] = total;
    } else {
      store_float(out_dtype, out, index, divisor == 1 ? total : total / divisor);
    }
  }
};

// The position of the largest or smallest element. NaN beats any number, and the lowest position wins a tie.
struct ArgExtreme {
  DType dtype;
  const void* in;
  int64_t* out;
  bool largest;

  template <class T>
  struct Reducer;
  void visit(const auto& body) const {
    visit_number(dtype, [&]<class T>() { body(Reducer<T>{*this}); });
  }
};

template <class T>
struct ArgExtreme::Reducer : ArgExtreme {
  struct State {
    Wide<T> value;
    int64_t position;
  };

  static BACKREEL_HOST_DEVICE State identity() { return {0, -1}; }
  BACKREEL_HOST_DEVICE State load(int64_t offset, int64_t position) const {
    return {widen(static_cast<const T*>(in)[offset]), position};
  }
  BACKREEL_HOST_DEVICE State merge(State a, State b) const {
    if (a.position < 0 || b.position < 0) return a.position < 0 ? b : a;
    if (is_nan(a.value) != is_nan(b.value)) return is_nan(a.value) ? a : b;
    if (a.value == b.value || is_nan(a.value)) return a.position < b.position ? a : b;
    return (a.value > b.value) == largest ? a : b;
  }
  BACKREEL_HOST_DEVICE void store(int64_t index, State best) const { out[index] = best.position; }
};

}  // namespace backreel::detail
