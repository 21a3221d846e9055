#include "core/files/file_checks.h"

#include <cerrno>

#include "core/runtime/capture.h"
#include "core/tensor/layout.h"

namespace backreel::detail {

std::string quote(std::string_view name) {
  constexpr size_t kMaxBytes = 200;
  return "'" + printable(name.substr(0, kMaxBytes)) + (name.size() > kMaxBytes ? "...'" : "'");
}

std::string describe(const StoredTensor& stored) {
  return (stored.dtype ? message(*stored.dtype) : quote(stored.stored_dtype)) + format_shape(stored.shape);
}

void FileChecks::call(bool succeeded, const char* action) const {
  if (!succeeded) call(std::error_code(errno, std::generic_category()), action);
}

void FileChecks::call(const std::error_code& error, const char* action) const {
  if (error) fail("cannot ", action, " it: ", error.message());
}

void FileChecks::fail_with(std::initializer_list<Part> parts) const {
  check_.fail("'", printable(path_.native()), "': ", join(parts));
}

FileCall::FileCall(const char* op) : check_(op), span_(op) { refuse_setting_in_capture(op); }

}  // namespace backreel::detail
