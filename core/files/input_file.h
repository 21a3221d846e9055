#pragma once

#include "core/files/descriptor.h"
#include "core/files/file_checks.h"

namespace backreel::detail {

// As in Python's safetensors. It bounds what a file can make us parse.
inline constexpr uint64_t kMaxHeaderBytes = 100'000'000;

// Bytes that are read by position: a file, or a member of an archive.
class Input {
 public:
  static constexpr size_t kChunkBytes = size_t{2} << 20U;  // What one thread reads at a time.

  // How many threads should read this many bytes.
  static int threads_for(uint64_t bytes);

  virtual ~Input() = default;

  const FileChecks& check() const { return check_; }
  uint64_t size() const { return size_; }

  // Reads exactly that many bytes, or throws.
  virtual void read(uint64_t offset, void* destination, size_t bytes) const = 0;
  // Starts readahead, and does not wait.
  virtual void prefetch(uint64_t /*offset*/, size_t /*bytes*/) const {}
  // Stops at the end of the input.
  std::string read_up_to(uint64_t offset, size_t bytes) const;
  // Throws unless a header of that length is allowed, and is all there.
  void check_header(uint64_t offset, uint64_t bytes) const;

 protected:
  Input(FileChecks check, uint64_t size) : check_(std::move(check)), size_(size) {}
  Input(Input&&) = default;

  FileChecks check_;
  uint64_t size_;
};

// A regular file, which threads can share. It stays the same file if a save replaces its name.
class InputFile final : public Input {
 public:
  explicit InputFile(FileChecks check);

  // A large read uses several threads.
  void read(uint64_t offset, void* destination, size_t bytes) const override;
  void prefetch(uint64_t offset, size_t bytes) const override;
  // Throws unless these bytes can be read. It leaves them in the page cache.
  void check_readable(uint64_t offset, uint64_t bytes) const;

 private:
  Descriptor descriptor_;
};

}  // namespace backreel::detail
