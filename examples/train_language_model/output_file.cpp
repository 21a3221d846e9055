#include "output_file.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>

namespace lm {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse(const std::string& path, int cause) {
  throw std::system_error(cause, std::generic_category(), "cannot write '" + path + "'");
}

// Where a write would land. A link may lead to a file that is yet to be made.
fs::path destination_of(const std::string& path) {
  constexpr int kMaxLinks = 40;
  std::error_code ignored;
  fs::path place = fs::absolute(path, ignored);
  for (int links = 0; links < kMaxLinks && fs::is_symlink(place, ignored); ++links) {
    place = place.parent_path() / fs::read_symlink(place, ignored);
  }
  return place;
}

}  // namespace

void require_writable(const std::string& path) {
  if (access(path.c_str(), W_OK) == 0) {
    if (fs::is_directory(path)) refuse(path, EISDIR);
    return;
  }
  if (errno != ENOENT) refuse(path, errno);
  require_writable_folder(path);
}

void require_writable_folder(const std::string& path) {
  const fs::path folder = destination_of(path).parent_path();
  if (access(folder.c_str(), W_OK | X_OK) != 0) refuse(path, errno);
}

bool is_same_file(const std::string& first, const std::string& second) {
  std::error_code ignored;
  if (fs::equivalent(first, second, ignored)) return true;
  const fs::path one = destination_of(first);
  const fs::path other = destination_of(second);
  return one.filename() == other.filename() &&
         fs::equivalent(one.parent_path(), other.parent_path(), ignored);
}

// Through stdio, which says why it failed. A full disk may show only when the file is closed.
void write_file(const std::string& path, std::string_view contents) {
  std::FILE* file = std::fopen(path.c_str(), "wb");
  if (file == nullptr) refuse(path, errno);
  const bool written = std::fwrite(contents.data(), 1, contents.size(), file) == contents.size();
  const int cause = errno;
  if (std::fclose(file) != 0) refuse(path, errno);
  if (!written) refuse(path, cause);
}

}  // namespace lm
