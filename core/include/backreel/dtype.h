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

/// The enumerator's spelling, such as "bf16".
std::string_view dtype_name(DType dtype);
/// Prints its `dtype_name`.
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

/// An f16 element on the host.
struct Half {
  std::uint16_t bits;  ///< Laid out as CUDA's `__half`.
  Half() = default;
  explicit Half(float value);  ///< Rounds to nearest, ties to even.
  operator float() const;      ///< Exact.
};

/// A bf16 element on the host.
struct BFloat16 {
  std::uint16_t bits;  ///< Laid out as CUDA's `__nv_bfloat16`.
  BFloat16() = default;
  explicit BFloat16(float value);  ///< Rounds to nearest, ties to even.
  operator float() const;          ///< Exact.
};

/// An f8e4m3fn element on the host. The format has no infinity, so what rounds past 448 becomes NaN.
struct Float8E4M3 {
  std::uint8_t bits;  ///< Laid out as CUDA's `__nv_fp8_e4m3`.
  Float8E4M3() = default;
  explicit Float8E4M3(float value);  ///< Rounds to nearest, ties to even.
  operator float() const;            ///< Exact.
};

/// An f8e5m2 element on the host. What rounds past 57344 becomes infinity.
struct Float8E5M2 {
  std::uint8_t bits;  ///< Laid out as CUDA's `__nv_fp8_e5m2`.
  Float8E5M2() = default;
  explicit Float8E5M2(float value);  ///< Rounds to nearest, ties to even.
  operator float() const;            ///< Exact.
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
