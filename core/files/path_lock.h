#pragma once

#include "core/files/descriptor.h"
#include "core/files/file_checks.h"

namespace backreel::detail {

// Excludes other threads and processes that lock the same path for the same purpose. A save replaces the
// path's file, so the lock is on an empty one beside it.
class PathLock {
 public:
  // A save waits for its turn, and a claim throws if there is another.
  enum class Purpose { save, claim };

  [[nodiscard]] PathLock(const FileChecks& check, Purpose purpose);
  PathLock(const PathLock&) = delete;
  PathLock& operator=(const PathLock&) = delete;
  ~PathLock();

 private:
  bool is_in_place() const;

  std::filesystem::path place_;
  Descriptor descriptor_;
};

}  // namespace backreel::detail
