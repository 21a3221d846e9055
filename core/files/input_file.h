#pragma once

#include "files/descriptor.h"
#include "files/file_checks.h"

namespace backreel::detail {

// As in Python's safetensors. It bounds what a file can make us parse.
inline constexpr uint64_t kMostHeaderBytes = 100'000'000;

// A regular file, read by position, so that threads can share it. It stays the same file if a save replaces
// its name.
class InputFile {
 public:
  // What one thread reads at a time.
  static constexpr size_t kChunkBytes = size_t{2} << 20U;

  explicit InputFile(FileChecks check);

  const FileChecks& check() const { return check_; }
  uint64_t size() const { return size_; }

  // Reads all of them, on several threads if they are many.
  void read(uint64_t offset, void* destination, size_t bytes) const;
  // Asks the disk for them, and does not wait.
  void prefetch(uint64_t offset, size_t bytes) const;
  // Fewer where the file ends first.
  std::string read_up_to(uint64_t offset, size_t bytes) const;
  // Throws unless the disk gives these bytes. It leaves them in the system's cache.
  void check_readable(uint64_t offset, uint64_t bytes) const;
  // Throws unless a header of that length is allowed, and is all there.
  void check_header(uint64_t offset, uint64_t bytes) const;

 private:
  FileChecks check_;
  Descriptor descriptor_;
  uint64_t size_ = 0;
};

}  // namespace backreel::detail
