#pragma once

#include "core/files/descriptor.h"
#include "core/files/file_checks.h"

namespace backreel::detail {

// Excludes other threads and processes that lock the same path for the same purpose. A save replaces the
// path's file, so the lock is on an empty one beside it.
class PathLock {
 public:
  // If the lock is held, a save waits and a claim throws.
  enum class Purpose { save, claim };

  [[nodiscard]] PathLock(const FileChecks& check, Purpose purpose);
  ~PathLock();

 private:
  bool is_still_linked() const;

  std::filesystem::path lock_path_;
  Descriptor descriptor_;
};

}  // namespace backreel::detail
