#include "oniguruma.h"

#include <backreel/files.h>

#include <algorithm>
#include <array>
#include <cctype>

namespace published {
namespace {

// Oniguruma has Unicode 16, and PCRE2 may have only 14. These are the characters between, by category.
constexpr auto kNewCharacters = std::to_array<std::array<std::string_view, 2>>({
    {"Lu", "1C89 A7CB-A7CC A7DA A7DC 10D50-10D65"},
    {"Ll", "1C8A A7CD A7DB 10D70-10D85 1DF25-1DF2A"},
    {"Lm", "10D4E 10D6F 16D40-16D42 16D6B-16D6C 1E030-1E06D 1E4EB"},
    {"Lo",
     "105C0-105F3 10D4A-10D4D 10D4F 10EC2-10EC4 1123F-11240 11380-11389 1138B 1138E 11390-113B5 113B7 113D1 "
     "113D3 11BC0-11BE0 11F02 11F04-11F10 11F12-11F33 1342F 13441-13446 13460-143FA 16100-1611D 16D43-16D6A "
     "18CFF 1B132 1B155 1E4D0-1E4EA 1E5D0-1E5ED 1E5F0 2B739 2EBF0-2EE5D 31350-323AF"},
    {"M",
     "897 CF3 ECE 10D69-10D6D 10EFC-10EFF 11241 113B8-113C0 113C2 113C5 113C7-113CA 113CC-113D0 113D2 "
     "113E1-113E2 11F00-11F01 11F03 11F34-11F3A 11F3E-11F42 11F5A 13440 13447-13455 1611E-1612F 1E08F "
     "1E4EC-1E4EF 1E5EE-1E5EF"},
    {"Nd",
     "10D40-10D49 116D0-116E3 11BF0-11BF9 11F50-11F59 16130-16139 16D70-16D79 1CCF0-1CCF9 1E4F0-1E4F9 "
     "1E5F1-1E5FA"},
    {"No", "1D2C0-1D2D3"},
    {"P", "1B4E-1B4F 1B7F 10D6E 113D4-113D5 113D7-113D8 11B00-11B09 11BE1 11F43-11F4F 16D6D-16D6F 1E5FF"},
    {"S",
     "2427-2429 2FFC-2FFF 31E4-31E5 31EF 10D8E-10D8F 1CC00-1CCEF 1CD00-1CEB3 1F6DC 1F774-1F776 1F77B-1F77F "
     "1F7D9 1F8B2-1F8BB 1F8C0-1F8C1 1FA75-1FA77 1FA87-1FA89 1FA8F 1FAAD-1FAAF 1FABB-1FABF 1FAC6 1FACE-1FACF "
     "1FADA-1FADC 1FADF 1FAE8-1FAE9 1FAF7-1FAF8 1FBCB-1FBEF"},
    {"Lt", ""},
    {"Z", ""},
});

// PCRE2's \s also has U+180E.
constexpr std::string_view kSpaces = R"(\t-\r\x{85}\p{Z})";

// As written between brackets. Empty if the category is not in the table.
std::string members_of(std::string_view category) {
  std::string members;
  for (const auto& [name, ranges] : kNewCharacters) {
    if (name != category && name.substr(0, 1) != category) continue;
    if (members.empty()) members = "\\p{" + std::string(category) + "}";
    if (ranges.empty()) continue;
    members += "\\x{";
    for (const char next : ranges) {
      if (next == ' ' || next == '-') {
        members += next == ' ' ? "}\\x{" : "}-\\x{";
      } else {
        members += next;
      }
    }
    members += '}';
  }
  return members;
}

// The escape that starts the text, with its braces.
std::string_view first_escape(std::string_view text) {
  const bool has_braces = text.starts_with("\\p{") || text.starts_with("\\x{");
  return text.substr(0, has_braces ? std::min(text.find('}'), text.size()) + 1 : 2);
}

// Empty if it is not implemented.
std::string translate_escape(std::string_view escape, bool is_in_class) {
  if (escape.size() < 2) return "";
  const unsigned char letter = escape[1];
  if (std::ispunct(letter) != 0 || std::string_view(" fnrt").find(escape[1]) != std::string_view::npos ||
      escape.starts_with("\\x{")) {
    return std::string(escape);
  }
  if (letter == 'S' && !is_in_class) return "[^" + std::string(kSpaces) + "]";
  std::string members;
  if (letter == 's') members = kSpaces;
  if (letter == 'd') members = members_of("Nd");
  if (letter == 'p' && escape.ends_with('}')) members = members_of(escape.substr(3, escape.size() - 4));
  return is_in_class || members.empty() ? members : "[" + members + "]";
}

// The start of the text, if the two libraries may read it differently.
std::string_view doubtful_syntax(std::string_view text, bool is_in_class) {
  const auto starts = [&](std::string_view start) { return text.starts_with(start); };
  if (is_in_class) return starts("[") || starts("&&") ? text.substr(0, 2) : "";
  constexpr auto kGroups =
      std::to_array<std::string_view>({"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"});
  if (starts("(?") && std::ranges::none_of(kGroups, starts)) return text.substr(0, 3);
  for (const std::string_view start : {"(*", "{,", "}+", "}?", "[]", "[^]"}) {
    if (starts(start)) return start;
  }
  return "";
}

}  // namespace

std::string oniguruma_to_pcre2(std::string_view expression, const Setting& origin) {
  const auto refuse = [&](std::string_view part) {
    origin.refuse("its " + backreel::printable(part.substr(0, 40)) + " is not implemented");
  };
  // Oniguruma's ^ and $ match at each line.
  std::string pattern = "(*LF)(?m)";
  bool is_in_class = false;
  while (!expression.empty()) {
    const char next = expression[0];
    if (next == '\\') {
      const std::string_view escape = first_escape(expression);
      const std::string translated = translate_escape(escape, is_in_class);
      if (translated.empty()) refuse(escape);
      pattern += translated;
      expression.remove_prefix(escape.size());
      continue;
    }
    if (const std::string_view doubt = doubtful_syntax(expression, is_in_class); !doubt.empty()) {
      refuse(doubt);
    }
    if (next == '[' || next == ']') is_in_class = next == '[';
    pattern += next;
    expression.remove_prefix(1);
  }
  return pattern;
}

}  // namespace published
