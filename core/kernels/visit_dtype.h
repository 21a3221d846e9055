#pragma once

#include <backreel/dtype.h>

#include <cstdint>

// From a run-time dtype to its element type: `visit_float(dtype, [&]<class T>() { ... })`.
namespace backreel::detail {

[[noreturn]] void throw_unhandled_dtype(DType dtype);

template <class... Types, class Visitor>
void visit_among(DType dtype, const Visitor& visitor) {
  const bool found = ((dtype == dtype_of<Types>() && (visitor.template operator()<Types>(), true)) || ...);
  if (!found) throw_unhandled_dtype(dtype);
}

template <class Visitor>
void visit_float(DType dtype, const Visitor& visitor) {
  visit_among<float, BFloat16, Half, double>(dtype, visitor);
}

template <class Visitor>
void visit_number(DType dtype, const Visitor& visitor) {
  visit_among<float, BFloat16, Half, double, int64_t, int32_t, int16_t, int8_t, uint8_t>(dtype, visitor);
}

template <class Visitor>
void visit_any(DType dtype, const Visitor& visitor) {
  visit_among<float, BFloat16, Half, double, int64_t, int32_t, int16_t, int8_t, uint8_t, bool, Float8E4M3,
              Float8E5M2>(dtype, visitor);
}

// For kernels that only move elements: an integer as wide as the dtype.
template <class Visitor>
void visit_bits(DType dtype, const Visitor& visitor) {
  const size_t bytes = element_size(dtype);
  const DType same_width = bytes == 8 ? i64 : bytes == 4 ? i32 : bytes == 2 ? i16 : u8;
  visit_among<int32_t, int16_t, int64_t, uint8_t>(same_width, visitor);
}

}  // namespace backreel::detail
