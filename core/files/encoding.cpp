#include "core/files/encoding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>

namespace backreel::detail {
namespace {

static_assert(std::endian::native == std::endian::little);

template <size_t Width>
void reverse_each(uint8_t* bytes, size_t count) {
  for (size_t at = 0; at < count * Width; at += Width) std::reverse(bytes + at, bytes + at + Width);
}

// The narrow values lie at the start of the wide ones' memory, so these work from the end.
template <class Unsigned, class Signed>
void widen_integers(const FileChecks& check, const Tensor& host) {
  auto* wide = host.data<Signed>();
  for (int64_t i = host.numel(); i-- > 0;) {
    Unsigned value = 0;
    std::memcpy(&value, reinterpret_cast<const std::byte*>(wide) + (i * sizeof(Unsigned)), sizeof(value));
    check.that(std::in_range<Signed>(value), "it holds the uint64 value ", value,
               ", which no dtype can hold exactly. Save its view('int64') to keep the bits");
    wide[i] = static_cast<Signed>(value);
  }
}

// The first of two 4-bit elements is the low half of their byte, as in PyTorch.
template <class Float, unsigned Bits, class ValueOf>
void widen_floats(const Tensor& host, bool skips_nibble, ValueOf value_of) {
  std::array<Float, 1U << Bits> table;
  for (unsigned code = 0; code < table.size(); ++code) table[code] = Float(value_of(code));
  const auto* codes = static_cast<const uint8_t*>(host.raw_data());
  auto* wide = host.data<Float>();
  for (size_t i = host.numel(); i-- > 0;) {
    const size_t bit = (i + (skips_nibble ? 1 : 0)) * Bits;
    wide[i] = table[(codes[bit / 8] >> (bit % 8)) % table.size()];
  }
}

// A sign, an exponent and a mantissa, with subnormals and no infinity.
template <unsigned ExponentBits, unsigned MantissaBits, int Bias>
float finite_float(unsigned code) {
  constexpr unsigned kOne = 1U << MantissaBits;
  const int exponent = static_cast<int>((code / kOne) % (1U << ExponentBits));
  const auto significand = static_cast<float>((code % kOne) + (exponent > 0 ? kOne : 0));
  const float size = std::ldexp(significand / kOne, std::max(exponent, 1) - Bias);
  return code >> (ExponentBits + MantissaBits) != 0 ? -size : size;
}

// NaN takes the place of -0.
template <unsigned ExponentBits>
float fnuz_float(unsigned code) {
  return code == 0x80 ? NAN : finite_float<ExponentBits, 7 - ExponentBits, 1 << (ExponentBits - 1)>(code);
}

float power_of_two(unsigned code) {
  return code == 0xff ? NAN : std::ldexp(1.0F, static_cast<int>(code) - 127);
}

}  // namespace

size_t Encoding::bits() const {
  switch (element) {
    case Element::plain: return 8 * element_size(dtype);
    case Element::u16: return 16;
    case Element::u32: return 32;
    case Element::u64: return 64;
    case Element::f4e2m1: return 4;
    default: return 8;
  }
}

void swap_byte_order(void* elements, size_t count, size_t width) {
  if (width == 2) reverse_each<2>(static_cast<uint8_t*>(elements), count);
  if (width == 4) reverse_each<4>(static_cast<uint8_t*>(elements), count);
  if (width == 8) reverse_each<8>(static_cast<uint8_t*>(elements), count);
}

void decode(const FileChecks& check, const Tensor& host, Encoding encoding, bool skips_nibble) {
  if (encoding.is_big_endian) swap_byte_order(host.raw_data(), host.numel(), encoding.bits() / 8);
  switch (encoding.element) {
    case Element::u16: return widen_integers<uint16_t, int32_t>(check, host);
    case Element::u32: return widen_integers<uint32_t, int64_t>(check, host);
    case Element::u64: return widen_integers<uint64_t, int64_t>(check, host);
    case Element::f8e8m0: return widen_floats<BFloat16, 8>(host, false, power_of_two);
    case Element::f8e4m3fnuz: return widen_floats<BFloat16, 8>(host, false, fnuz_float<4>);
    case Element::f8e5m2fnuz: return widen_floats<BFloat16, 8>(host, false, fnuz_float<5>);
    case Element::f4e2m1: return widen_floats<Float8E4M3, 4>(host, skips_nibble, finite_float<2, 1, 1>);
    case Element::plain: break;
  }
  // NumPy takes any byte but 0 as true, and C++ leaves such a bool undefined.
  if (encoding.dtype != boolean) return;
  for (uint8_t& byte : std::span(static_cast<uint8_t*>(host.raw_data()), host.numel())) {
    byte = std::min<uint8_t>(byte, 1);
  }
}

}  // namespace backreel::detail
