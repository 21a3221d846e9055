#include "core/tensor/checks.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>

#include "core/kernels/visit_dtype.h"
#include "core/tensor/storage_observer.h"

namespace backreel::detail {

std::ostream& operator<<(std::ostream& out, About about) {
  const Tensor& tensor = about.tensor;
  if (!tensor.defined()) return out << "undefined";
  return out << tensor.dtype() << tensor.shape() << ' ' << tensor.device();
}

bool holds_exactly(DType integer_dtype, double value) {
  bool in_range = false;
  visit_among<bool, uint8_t, int8_t, int16_t, int32_t, int64_t>(integer_dtype, [&]<class T>() {
    using Limits = std::numeric_limits<T>;
    in_range = value >= static_cast<double>(Limits::min()) && value < std::ldexp(1.0, Limits::digits);
  });
  return in_range && std::trunc(value) == value;
}

bool are_mixed_scalars(const Tensor& a, const Tensor& b) {
  const auto is_float_scalar = [](const Tensor& x) { return x.dim() == 0 && is_arithmetic_float(x.dtype()); };
  return a.defined() && b.defined() && a.dtype() != b.dtype() && is_float_scalar(a) && is_float_scalar(b);
}

void Checks::fail_with(std::initializer_list<Part> parts) const {
  throw Error(message(op_, ": ", join(parts)));
}

void Checks::defined(std::string_view role, const Tensor& tensor) const {
  that(tensor.defined(), role, " must hold a tensor, but is undefined", kWhyUndefined);
}

void Checks::floating(std::string_view role, const Tensor& tensor) const {
  defined(role, tensor);
  that(is_arithmetic_float(tensor.dtype()), role, " must be f16, bf16, f32 or f64, but is ", about(tensor));
}

void Checks::numeric(std::string_view role, const Tensor& tensor) const {
  defined(role, tensor);
  that(is_arithmetic_float(tensor.dtype()) || is_integer(tensor.dtype()), role,
       " must be an integer, f16, bf16, f32 or f64, but is ", about(tensor));
}

void Checks::rank(std::string_view role, const Tensor& tensor, int rank, std::string_view layout) const {
  defined(role, tensor);
  that(tensor.dim() == rank, role, " must be ", layout, ", but is ", about(tensor));
}

void Checks::same_device(std::string_view role, const Tensor& tensor, std::string_view other_role,
                         const Tensor& other) const {
  defined(role, tensor);
  defined(other_role, other);
  that(tensor.device() == other.device(), role, " and ", other_role, " must be on one device, but are ",
       about(tensor), " and ", about(other), "; move one with to()");
}

void Checks::alike(std::string_view role, const Tensor& tensor, std::string_view other_role,
                   const Tensor& other) const {
  same_device(role, tensor, other_role, other);
  that(tensor.dtype() == other.dtype(), role, " and ", other_role, " must have one dtype, but are ",
       about(tensor), " and ", about(other), "; convert one with to()");
}

void Checks::parameter(std::string_view data_role, const Tensor& data, std::string_view parameter_role,
                       const Tensor& parameter) const {
  same_device(data_role, data, parameter_role, parameter);
  if (!is_16_bit_float(data.dtype()) || parameter.dtype() != f32) {
    alike(data_role, data, parameter_role, parameter);
  }
}

void Checks::like(std::string_view role, const Tensor& tensor, const Shape& shape, DType dtype,
                  Device device) const {
  that(tensor.defined() && tensor.shape() == shape && tensor.dtype() == dtype && tensor.device() == device,
       role, " must be ", dtype, shape, ' ', device, ", but is ", about(tensor));
}

void Checks::size(const Shape& shape) const {
  // Zeros are left out, because the strides of an empty tensor must not overflow either.
  int64_t bytes = sizeof(double);
  for (const int64_t size : shape) {
    that(size >= 0, "sizes must not be negative, but the shape is ", shape);
    that(!__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes), "the size of shape ", shape,
         " overflows: a tensor has fewer than 2^60 elements");
  }
}

void Checks::unrounded(DType dtype, double value) const {
  const bool is_coarse = std::abs(value) >= 0x1p53 && std::abs(value) <= 0x1p63;
  that(dtype != i64 || !is_coarse,
       "a number beside i64 must be below 2^53 in size, where a double is exact, but is ", value,
       "; pass it in a tensor");
}

void Checks::holds(DType dtype, double value) const {
  unrounded(dtype, value);
  that(is_floating_point(dtype) || holds_exactly(dtype, value), dtype, " cannot hold ", std::setprecision(15),
       value, "; convert with to() first");
}

int Checks::axis(int dim, const Tensor& tensor, int extra_axes) const {
  defined("the input", tensor);
  const int rank = tensor.dim() + extra_axes;
  that(rank > 0, "dim is ", dim, ", but ", about(tensor), " has no axes");
  that(dim >= -rank && dim < rank, "dim must be from ", -rank, " to ", rank - 1, " for ", about(tensor),
       ", but is ", dim);
  notify_scalars(dim);
  return dim < 0 ? dim + rank : dim;
}

Shape Checks::broadcast(const Shape& a, const Shape& b) const {
  if (a == b) return a;
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape result = a.size() < b.size() ? b : a;
  size_t axis = result.size() - shorter.size();
  for (const int64_t size : shorter) {
    int64_t& merged = result[axis++];
    that(size == merged || size == 1 || merged == 1, "shapes must broadcast, but are ", a, " and ", b);
    if (size != 1) merged = size;
  }
  size(result);
  return result;
}

}  // namespace backreel::detail
