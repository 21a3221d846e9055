#include "text.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace lm {
namespace {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

}  // namespace

// Through stdio, which tells a failed read from the end of the file, and why it failed.
std::string read_text(const std::string& path) try {
  const auto failure = [&] {
    const int cause = errno;
    return std::system_error(cause, std::generic_category(), "cannot read '" + path + "'");
  };
  const std::unique_ptr<std::FILE, CloseFile> file(std::fopen(path.c_str(), "rb"));
  if (!file) throw failure();
  // A pipe or a device has no size, and may have no end.
  constexpr std::size_t kMaxStreamed = std::size_t{1} << 30U;
  const std::size_t size = std::filesystem::is_regular_file(path) ? std::filesystem::file_size(path) : 0;
  if (std::cmp_greater(size, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE))) throw std::bad_alloc();
  std::string text;
  text.reserve(size);
  std::array<char, 65536> block{};
  while (std::feof(file.get()) == 0) {
    const std::size_t count = std::fread(block.data(), 1, block.size(), file.get());
    if (std::ferror(file.get()) != 0) throw failure();
    if (text.size() + count > std::max(size, kMaxStreamed)) {
      throw std::runtime_error("'" + path +
                               "' has not ended after 1 GiB. Save a longer text to a file first");
    }
    text.append(block.data(), count);
  }
  if (text.empty()) throw std::runtime_error("'" + path + "' is empty");
  return text;
} catch (const std::bad_alloc&) {
  throw std::runtime_error("'" + path + "' does not fit in memory. Train on a part of it");
}

std::string printable_lines(std::string_view bytes) {
  std::string lines;
  for (std::size_t end = bytes.find('\n'); end != std::string_view::npos; end = bytes.find('\n')) {
    lines += backreel::printable(bytes.substr(0, end)) + '\n';
    bytes.remove_prefix(end + 1);
  }
  return lines + backreel::printable(bytes);
}

std::uint64_t hash_of(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

SplitText split_text(std::string_view text, std::int64_t length) {
  const std::int64_t needed = 10 * (length + 1);
  if (std::ssize(text) < needed) {
    throw std::runtime_error("the text is too short: this size needs " + std::to_string(needed) +
                             " bytes, but it has " + std::to_string(text.size()));
  }
  const std::size_t cut = text.size() - (text.size() / 10);
  return {.training = text.substr(0, cut), .held_out = text.substr(cut)};
}

backreel::Tensor windows_of(std::string_view text, const std::vector<std::int64_t>& starts,
                            std::int64_t length) {
  std::vector<std::int32_t> bytes;
  for (const std::int64_t start : starts) {
    for (const unsigned char byte : text.substr(start, length)) bytes.push_back(byte);
  }
  return backreel::tensor(bytes, {std::ssize(starts), length});
}

}  // namespace lm
