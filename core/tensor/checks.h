#pragma once

#include <backreel/error.h>
#include <backreel/tensor.h>

#include <string_view>

#include "core/util/message.h"

namespace backreel::detail {

// Prints as "bf16[4,16] cuda:0", and costs nothing until it is printed.
struct About {
  const Tensor& tensor;
};
std::ostream& operator<<(std::ostream& out, About about);
inline About about(const Tensor& tensor) { return {tensor}; }

// Ends an error about an undefined tensor, with the usual cause.
inline constexpr const char* kWhyUndefined =
    " (as grad() is before backward, after zero_grad, and for a result of an op)";

// Argument checks whose errors name one op. A `role` is the argument's name.
class Checks {
 public:
  // `op` must be a literal, since a GPU may report it long after the call.
  constexpr explicit Checks(const char* op) : op_(op) {}
  constexpr const char* op() const { return op_; }

  template <class... Parts>
  [[noreturn, gnu::always_inline]] void fail(const Parts&... parts) const {
    fail_with({parts...});
  }

  template <class... Parts>
  [[gnu::always_inline]] void that(bool holds, const Parts&... parts) const {
    if (!holds) fail(parts...);
  }

  void defined(std::string_view role, const Tensor& tensor) const;
  // f16, bf16, f32 or f64.
  void floating(std::string_view role, const Tensor& tensor) const;
  // Those four, or an integer.
  void numeric(std::string_view role, const Tensor& tensor) const;
  // `layout` names the axes, as in "[rows, features]".
  void rank(std::string_view role, const Tensor& tensor, int rank, std::string_view layout) const;
  void same_device(std::string_view role, const Tensor& tensor, std::string_view other_role,
                   const Tensor& other) const;
  // The same dtype and device.
  void alike(std::string_view role, const Tensor& tensor, std::string_view other_role,
             const Tensor& other) const;
  // The same for a gain, a bias or other weights of `data`, but these may also be f32 beside 16 bits.
  void parameter(std::string_view data_role, const Tensor& data, std::string_view parameter_role,
                 const Tensor& parameter) const;
  // Exactly this shape, dtype and device.
  void like(std::string_view role, const Tensor& tensor, const Shape& shape, DType dtype,
            Device device) const;
  // No negative size, and no overflow in counting elements or bytes.
  void size(const Shape& shape) const;
  // An integer dtype must hold the value exactly.
  void holds(DType dtype, double value) const;
  // From 2^53 up, an i64 may have been rounded on its way into a double.
  void unrounded(DType dtype, double value) const;

  // Resolves a negative dim. `extra_axes` admits positions past the last axis.
  int axis(int dim, const Tensor& tensor, int extra_axes = 0) const;
  // The shape that both broadcast to.
  Shape broadcast(const Shape& a, const Shape& b) const;

 private:
  [[noreturn, gnu::cold]] void fail_with(std::initializer_list<Part> parts) const;

  const char* op_;
};

constexpr bool is_arithmetic_float(DType dtype) { return dtype >= f16; }
constexpr bool is_16_bit_float(DType dtype) { return dtype == f16 || dtype == bf16; }
constexpr bool is_integer(DType dtype) { return dtype != boolean && !is_floating_point(dtype); }
bool holds_exactly(DType integer_dtype, double value);

// 0-d floats of two dtypes, the only case of type promotion: a loss is f32, and what is added may not be.
bool are_mixed_scalars(const Tensor& a, const Tensor& b);

// The dtype that accumulators and optimizer state of this float dtype are kept in.
constexpr DType wide_dtype(DType dtype) { return dtype == f64 ? f64 : f32; }

}  // namespace backreel::detail
