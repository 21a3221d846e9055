#include <backreel/files.h>

#include <array>
#include <bit>

namespace backreel {
namespace {

// The bytes in the printable character at the start, or 0 if there is none.
size_t printable_length(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;

  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > bytes.size()) return 0;
  char32_t code = lead & (0x7fU >> length);
  for (const unsigned char byte : bytes.substr(1, length - 1)) {
    if ((byte & 0xc0U) != 0x80) return 0;
    code = (code << 6U) | (byte & 0x3fU);
  }
  // Below these lie overlong forms, and the control characters from 0x80 to 0x9f.
  constexpr std::array<char32_t, 3> kMin{0xa0, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= kMin[length - 2] && code <= 0x10ffff && !is_surrogate ? length : 0;
}

}  // namespace

std::string printable(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  while (!bytes.empty()) {
    const auto byte = static_cast<unsigned char>(bytes[0]);
    const size_t length = printable_length(bytes);
    if (length > 0) {
      text += bytes.substr(0, length);
    } else {
      text += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    }
    bytes.remove_prefix(length > 0 ? length : 1);
  }
  return text;
}

}  // namespace backreel
