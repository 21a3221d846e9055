#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace backreel::testing {

std::string read_bytes(const std::filesystem::path& path);
void write_bytes(const std::filesystem::path& path, std::string_view bytes);
// In place, which is far quicker than writing the file again.
void flip_bit(const std::filesystem::path& path, size_t bit);

// One of those in tests/core/files/samples.
std::filesystem::path sample(const std::string& name);

// A file's bytes, with whatever header a test needs.
std::string safetensors_bytes(const std::string& header, const std::string& data = "");
std::string npy_bytes(const std::string& header, const std::string& data = "");

// A path for a test to write to. Whatever is there goes at the end of the scope.
class TemporaryFile {
 public:
  TemporaryFile();
  explicit TemporaryFile(std::string_view bytes);
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile();

  const std::string& path() const { return path_; }
  std::string read() const { return read_bytes(path_); }

 private:
  std::string path_;
};

class TemporaryFolder {
 public:
  TemporaryFolder() { std::filesystem::create_directory(path()); }

  const std::string& path() const { return place_.path(); }
  std::string operator/(const std::string& name) const { return path() + "/" + name; }
  // Of all that is in it, sorted, with spaces between.
  std::string names() const;

 private:
  TemporaryFile place_;
};

}  // namespace backreel::testing
