#pragma once

#include <memory>

#include "core/files/input_file.h"

struct zip;

// The library's only use of libzip.
namespace backreel::detail {

class ZipArchive {
 public:
  // Throws unless it is a zip archive whose members can be as large as it says.
  explicit ZipArchive(const InputFile& file);

  // The members' names, by index.
  const std::vector<std::string>& names() const { return names_; }
  // Use the result on one thread, while the archive lives. Sequential reads are fast, and reading the last
  // byte checks the CRC.
  std::unique_ptr<Input> open(size_t member) const;

 private:
  FileChecks check_;
  std::unique_ptr<zip, void (*)(zip*)> archive_;
  std::vector<std::string> names_;
  std::vector<uint64_t> sizes_;
};

}  // namespace backreel::detail
