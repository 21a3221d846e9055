#include "core/util/text.h"

#include <backreel/files.h>

#include <array>
#include <bit>

namespace backreel {
namespace {

// The length of the UTF-8 character at the start, or 0 if there is none.
size_t utf8_length(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return 1;

  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > bytes.size()) return 0;
  char32_t code = lead & (0x7fU >> length);
  for (const unsigned char byte : bytes.substr(1, length - 1)) {
    if ((byte & 0xc0U) != 0x80) return 0;
    code = (code << 6U) | (byte & 0x3fU);
  }
  constexpr std::array<char32_t, 3> kMin{0x80, 0x800, 0x10000};  // Below these lie overlong forms.
  const bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= kMin[length - 2] && code <= 0x10ffff && !is_surrogate ? length : 0;
}

// Copies each character that `keeps` accepts, and replaces every other byte by `escape(byte)`.
std::string escaped(std::string_view bytes, bool (*keeps)(std::string_view), std::string (*escape)(uint8_t)) {
  std::string text;
  while (!bytes.empty()) {
    const std::string_view character = bytes.substr(0, utf8_length(bytes));
    const bool is_kept = !character.empty() && keeps(character);
    text += is_kept ? std::string(character) : escape(bytes[0]);
    bytes.remove_prefix(is_kept ? character.size() : 1);
  }
  return text;
}

std::string hex(uint8_t byte) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  return {kDigits[byte / 16], kDigits[byte % 16]};
}

}  // namespace

std::string printable(std::string_view bytes) {
  // The control characters are those below U+0020, and U+007F to U+009F.
  const auto keeps = [](std::string_view c) { return (c >= " " && c <= "~") || c >= "\xc2\xa0"; };
  return escaped(bytes, keeps, [](uint8_t byte) { return "\\x" + hex(byte); });
}

bool detail::is_utf8(std::string_view bytes) {
  while (!bytes.empty() && utf8_length(bytes) > 0) bytes.remove_prefix(utf8_length(bytes));
  return bytes.empty();
}

std::string detail::json_string(std::string_view bytes) {
  const auto keeps = [](std::string_view c) { return c >= " " && c != "\"" && c != "\\"; };
  const auto escape = [](uint8_t byte) -> std::string {
    const size_t short_form = std::string_view("\"\\\b\f\n\r\t").find(static_cast<char>(byte));
    if (short_form != std::string_view::npos) return {'\\', R"("\bfnrt)"[short_form]};
    return byte < 0x80 ? "\\u00" + hex(byte) : "\\ufffd";
  };
  return '"' + escaped(bytes, keeps, escape) + '"';
}

}  // namespace backreel
