#pragma once

#include <locale>
#include <sstream>
#include <string>

namespace backreel::detail {

// A stream whose numbers read the same whatever locale the program has set.
inline std::ostringstream plain_stream() {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  return stream;
}

template <class... Parts>
std::string message(const Parts&... parts) {
  std::ostringstream stream = plain_stream();
  (stream << ... << parts);
  return stream.str();
}

}  // namespace backreel::detail
