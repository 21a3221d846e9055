#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <string_view>
#include <type_traits>

namespace backreel {

/// The type of a tensor's elements. The two f8 types are for storage, comparison and casts.
enum class DType { boolean, u8, i8, i16, i32, i64, f8e4m3fn, f8e5m2, f16, bf16, f32, f64 };
using enum DType;

/// The enumerator's spelling, such as "bf16", which is also how it prints.
std::string_view dtype_name(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

/// Bytes in one element.
constexpr std::size_t element_size(DType dtype) {
  switch (dtype) {
    case i64:
    case f64: return 8;
    case i32:
    case f32: return 4;
    case i16:
    case f16:
    case bf16: return 2;
    default: return 1;
  }
}

/// True for the six float types, f8 included.
constexpr bool is_floating_point(DType dtype) { return dtype >= f8e4m3fn; }

// Host element types for the narrow floats, laid out as CUDA's. They round to nearest, ties to even.

/// An f16 element.
struct Half {
  std::uint16_t bits;
  Half() = default;
  explicit Half(float value);
  operator float() const;
};

/// A bf16 element.
struct BFloat16 {
  std::uint16_t bits;
  BFloat16() = default;
  explicit BFloat16(float value);
  operator float() const;
};

/// An f8e4m3fn element. The format has no infinity, so what rounds past 448 becomes NaN.
struct Float8E4M3 {
  std::uint8_t bits;
  Float8E4M3() = default;
  explicit Float8E4M3(float value);
  operator float() const;
};

/// An f8e5m2 element. What rounds past 57344 becomes infinity.
struct Float8E5M2 {
  std::uint8_t bits;
  Float8E5M2() = default;
  explicit Float8E5M2(float value);
  operator float() const;
};

/// The dtype whose elements are of type T.
template <class T>
constexpr DType dtype_of() {
  using Element = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<Element, bool>) {
    return boolean;
  } else if constexpr (std::is_same_v<Element, std::uint8_t>) {
    return u8;
  } else if constexpr (std::is_integral_v<Element> && std::is_signed_v<Element>) {
    for (const DType dtype : {i8, i16, i32}) {
      if (element_size(dtype) == sizeof(T)) return dtype;
    }
    return i64;
  } else if constexpr (std::is_same_v<Element, Float8E4M3>) {
    return f8e4m3fn;
  } else if constexpr (std::is_same_v<Element, Float8E5M2>) {
    return f8e5m2;
  } else if constexpr (std::is_same_v<Element, Half>) {
    return f16;
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    return bf16;
  } else if constexpr (std::is_same_v<Element, float>) {
    return f32;
  } else {
    static_assert(std::is_same_v<Element, double>, "no dtype has this element type");
    return f64;
  }
}

}  // namespace backreel
