#pragma once

#include <string>
#include <string_view>

namespace backreel::detail {

bool is_utf8(std::string_view bytes);

// Quoted and escaped, and always valid JSON: a byte that is not UTF-8 becomes U+FFFD.
std::string json_string(std::string_view bytes);

}  // namespace backreel::detail
