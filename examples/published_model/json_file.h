#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace published {

struct JsonNode;

// A value in a JsonFile, which must outlive it, or the place where one could be. Null counts as not set.
// Every error is a std::runtime_error that names the file and the keys that lead here.
class Setting {
 public:
  // Those of a setting that is not set are not set either.
  Setting operator[](std::string_view key) const;
  bool is_set() const;
  bool is_list() const;
  // Of one that members() gave.
  const std::string& key() const;

  // Each throws unless the setting is set, and to that type.
  bool boolean() const;
  std::int64_t integer(std::int64_t least, std::int64_t most) const;
  double number() const;
  const std::string& string() const;

  bool boolean_or(bool fallback) const { return is_set() ? boolean() : fallback; }
  double number_or(double fallback) const { return is_set() ? number() : fallback; }
  std::string string_or(const std::string& fallback) const { return is_set() ? string() : fallback; }

  // Of a list, and of an object in the order of its keys. Empty if it is not set.
  std::vector<Setting> items() const;
  std::vector<Setting> members() const;

  // Where only the default is implemented, throws if it is set to anything else. The default is written in
  // JSON: "false", "0", "null" or "\"silu\"".
  void require(std::string_view json) const;
  // For one that cannot change a result, whatever it holds.
  void ignore() const;

  // "'FILE': rope_scaling.type PROBLEM"
  [[noreturn]] void fail(const std::string& problem) const;
  // "'FILE': hidden_act is "gelu", but REASON"
  [[noreturn]] void refuse(const std::string& reason) const;

 private:
  friend class JsonFile;
  explicit Setting(const JsonNode& node, std::string missing_keys = {});
  std::vector<Setting> children() const;

  // With missing keys, the nearest value that is there.
  const JsonNode* node_;
  std::string missing_keys_;
};

// A file of settings, in which one that is not implemented is an error, and never ignored.
class JsonFile {
 public:
  // Throws unless it holds one JSON object, with no key repeated.
  explicit JsonFile(const std::filesystem::path& path);

  Setting operator[](std::string_view key) const { return Setting(*root_)[key]; }
  // Throws if there are keys that nobody has asked for, and names them.
  void check_all_read() const;

 private:
  std::shared_ptr<const JsonNode> root_;
};

}  // namespace published
