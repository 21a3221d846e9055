#include <backreel/dtype.h>

#include <array>
#include <ostream>

#include "core/kernels/narrow_float.h"
#include "core/kernels/visit_dtype.h"
#include "core/tensor/checks.h"

namespace backreel {

std::string_view dtype_name(DType dtype) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"boolean", "u8", "i8", "i16", "i32", "i64", "f8e4m3fn", "f8e5m2", "f16", "bf16", "f32", "f64"});
  const auto index = static_cast<size_t>(dtype);
  return index < kNames.size() ? kNames[index] : "an unknown dtype";
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << dtype_name(dtype); }

void detail::throw_unhandled_dtype(DType dtype) { Checks("launch").fail("no kernel takes ", dtype); }

Half::Half(float value) : Half(detail::from_f32<Half>(value)) {}
Half::operator float() const { return detail::to_f32(*this); }

BFloat16::BFloat16(float value) : BFloat16(detail::from_f32<BFloat16>(value)) {}
BFloat16::operator float() const { return detail::to_f32(*this); }

Float8E4M3::Float8E4M3(float value) : Float8E4M3(detail::from_f32<Float8E4M3>(value)) {}
Float8E4M3::operator float() const { return detail::to_f32(*this); }

Float8E5M2::Float8E5M2(float value) : Float8E5M2(detail::from_f32<Float8E5M2>(value)) {}
Float8E5M2::operator float() const { return detail::to_f32(*this); }

}  // namespace backreel
