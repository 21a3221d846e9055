#pragma once

#include <cstddef>
#include <string_view>

namespace published {

struct Utf8Sequence {
  // An unfinished one is cut short by the end of the bytes.
  enum class Kind { character, unfinished, invalid };

  Kind kind;
  std::size_t size;
};

// The start of `bytes`, which are not empty. One that is no character is what Unicode calls a maximal
// subpart: the bytes that one U+FFFD replaces.
Utf8Sequence first_sequence(std::string_view bytes);

// Throws, with the offset, unless the text is UTF-8.
void check_utf8(std::string_view text);

}  // namespace published
