#include "tests/support/test_files.h"

#include <fstream>
#include <random>
#include <set>
#include <sstream>

namespace backreel::testing {
namespace {

namespace fs = std::filesystem;

std::string with_length(const std::string& header, size_t length_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), length_bytes) + header;
}

}  // namespace

std::string read_bytes(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void write_bytes(const fs::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

void flip_bit(const fs::path& path, size_t bit) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const auto at = static_cast<std::streamoff>(bit / 8);
  const int byte = file.seekg(at).get();
  file.seekp(at).put(static_cast<char>(byte ^ (1 << (bit % 8))));
}

fs::path sample(const std::string& name) { return fs::path(BACKREEL_SAMPLES) / name; }

std::string safetensors_bytes(const std::string& header, const std::string& data) {
  return with_length(header, 8) + data;
}

std::string npy_bytes(const std::string& header, const std::string& data) {
  return std::string("\x93NUMPY\x02") + '\0' + with_length(header, 4) + data;
}

TemporaryFile::TemporaryFile()
    : path_(fs::temp_directory_path() / ("backreel_" + std::to_string(std::random_device()()))) {}

TemporaryFile::TemporaryFile(std::string_view bytes) : TemporaryFile() { write_bytes(path_, bytes); }

TemporaryFile::~TemporaryFile() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::string TemporaryFolder::names() const {
  std::set<std::string> sorted;
  for (const fs::directory_entry& entry : fs::directory_iterator(path())) {
    sorted.insert(entry.path().filename());
  }
  std::string text;
  for (const std::string& name : sorted) text += (text.empty() ? "" : " ") + name;
  return text;
}

}  // namespace backreel::testing
