#pragma once

#include "core/files/descriptor.h"
#include "core/files/file_checks.h"

namespace backreel::detail {

// Tests turn it off, to take the path of file systems without O_TMPFILE, such as NFS.
inline constinit thread_local bool tries_unnamed_files = true;

// Follows symbolic links, so that a save keeps a link and replaces its target, which need not exist yet.
std::filesystem::path without_links(const FileChecks& check);

// New contents for a path, written beside it. The path changes only in `commit`, and atomically.
class OutputFile {
 public:
  explicit OutputFile(FileChecks check);
  ~OutputFile();

  void write(const void* source, size_t bytes);
  void write(std::string_view text) { write(text.data(), text.size()); }
  // Flushes to the disk, and then renames.
  void commit();

 private:
  std::string link_to_descriptor() const;

  FileChecks check_;
  std::filesystem::path target_, temporary_;
  Descriptor descriptor_;
  uint64_t written_ = 0, written_back_ = 0;
  bool temporary_exists_ = false;
};

}  // namespace backreel::detail
