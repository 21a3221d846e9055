#pragma once

#include <backreel/files.h>

#include <system_error>
#include <utility>

#include "core/profiler/span.h"
#include "core/tensor/checks.h"

namespace backreel::detail {

// Quotes and escapes a name for a message, and truncates it if it is very long.
std::string quote(std::string_view name);
// As in "bf16[4,16]". A dtype that we lack is spelled as in the file.
std::string describe(const StoredTensor& stored);

// Checks whose errors name one op and one file.
class FileChecks {
 public:
  FileChecks(const Checks& check, std::filesystem::path path) : check_(check), path_(std::move(path)) {}

  const std::filesystem::path& path() const { return path_; }
  // For the same op and another file.
  FileChecks of(std::filesystem::path path) const { return {check_, std::move(path)}; }

  template <class... Parts>
  [[noreturn, gnu::always_inline]] void fail(const Parts&... parts) const {
    fail_with({parts...});
  }

  template <class... Parts>
  [[gnu::always_inline]] void that(bool holds, const Parts&... parts) const {
    if (!holds) fail(parts...);
  }

  // After a system call, whose errno gives the cause. `action` is a verb.
  void call(bool succeeded, const char* action) const;
  void call(const std::error_code& error, const char* action) const;

 private:
  [[noreturn, gnu::cold]] void fail_with(std::initializer_list<Part> parts) const;

  Checks check_;
  std::filesystem::path path_;
};

// The scope of a load or save. It throws during capture, since a replay would not repeat the call.
class FileCall {
 public:
  // `op` must be a literal.
  [[nodiscard]] explicit FileCall(const char* op);

  FileChecks checks_for(const std::filesystem::path& path) const { return {check_, path}; }

 private:
  Checks check_;
  Span span_;
};

}  // namespace backreel::detail
