#pragma once

#include <string>
#include <string_view>

namespace lm {

enum class Newlines { keep, escape };

// Makes any bytes safe to print: control characters and whatever is not valid UTF-8 become \xNN.
std::string escape(std::string_view bytes, Newlines newlines);

}  // namespace lm
