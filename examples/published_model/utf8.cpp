#include "utf8.h"

#include <backreel/files.h>

#include <stdexcept>
#include <string>

namespace published {

using Kind = Utf8Sequence::Kind;

Utf8Sequence first_sequence(std::string_view bytes) {
  const unsigned char lead = bytes[0];
  if (lead < 0x80) return {Kind::character, 1};
  if (lead < 0xc2 || lead > 0xf4) return {Kind::invalid, 1};
  const std::size_t size =
      2 + static_cast<std::size_t>(lead >= 0xe0) + static_cast<std::size_t>(lead >= 0xf0);
  // The second byte's range rules out overlong forms, surrogates, and what lies past U+10FFFF.
  unsigned char least = 0x80;
  unsigned char most = 0xbf;
  if (lead == 0xe0) least = 0xa0;
  if (lead == 0xf0) least = 0x90;
  if (lead == 0xed) most = 0x9f;
  if (lead == 0xf4) most = 0x8f;
  for (std::size_t i = 1; i < size; ++i, least = 0x80, most = 0xbf) {
    if (i == bytes.size()) return {Kind::unfinished, i};
    const unsigned char next = bytes[i];
    if (next < least || next > most) return {Kind::invalid, i};
  }
  return {Kind::character, size};
}

void check_utf8(std::string_view text) {
  for (std::size_t at = 0; at < text.size();) {
    const auto [kind, size] = first_sequence(text.substr(at));
    if (kind != Kind::character) {
      throw std::runtime_error("the text is not UTF-8: it has " + backreel::printable(text.substr(at, size)) +
                               " at byte offset " + std::to_string(at));
    }
    at += size;
  }
}

}  // namespace published
