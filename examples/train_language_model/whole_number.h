#pragma once

#include <CLI/CLI.hpp>

#include <charconv>
#include <limits>
#include <string>

namespace lm {

// CLI11 alone would read 010 as octal, and clip a number that overflows.
template <class Integer>
CLI::Validator whole_number_from(Integer min) {
  const auto normalise = [min](std::string& text) -> std::string {
    Integer value = 0;
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    if (error != std::errc{} || stop != end || value < min) {
      return "must be a whole number from " + std::to_string(min) + " to " +
             std::to_string(std::numeric_limits<Integer>::max()) + ", but is '" + text + "'";
    }
    text = std::to_string(value);
    return "";
  };
  return {normalise, ""};
}

}  // namespace lm
