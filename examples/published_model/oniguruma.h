#pragma once

#include <string>
#include <string_view>

#include "json_file.h"

namespace published {

// Rewrites a regular expression of Oniguruma's, which `tokenizers` uses, so that it means the same to PCRE2.
// What the two might read differently is an error that names `origin`.
std::string oniguruma_to_pcre2(std::string_view expression, const Setting& origin);

}  // namespace published
