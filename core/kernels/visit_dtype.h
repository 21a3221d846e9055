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
  switch (element_size(dtype)) {
    case 1: return visitor.template operator()<uint8_t>();
    case 2: return visitor.template operator()<int16_t>();
    case 4: return visitor.template operator()<int32_t>();
    default: return visitor.template operator()<int64_t>();
  }
}

}  // namespace backreel::detail
