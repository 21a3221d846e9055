#pragma once

#include <functional>
#include <span>

#include "core/files/input_file.h"

// The library's only use of nlohmann-json, which is slow to compile.
namespace backreel::detail {

struct JsonValue {
  // A count is a whole number that is not negative and fits an i64.
  enum class Kind { object, array, string, count, null, other };

  Kind kind;
  // The string, or how a number is written.
  std::string text = {};
  int64_t count = 0;
};

// The keys that lead to a value. An array's element has an empty key.
using JsonPath = std::span<const std::string>;

// Visits each value, a container before its contents, and builds no tree. So a bad document fails where it
// goes wrong, before the rest is read. A repeated key and deep nesting are errors.
void walk_json(const InputFile& file, uint64_t offset, uint64_t bytes,
               const std::function<void(JsonPath path, const JsonValue& value)>& visit);

// json_string, for text that must read back unchanged: throws unless it is UTF-8.
std::string checked_json_string(const FileChecks& check, std::string_view text);

}  // namespace backreel::detail
