#include "core/files/path_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>

#include "core/cpu/hash.h"
#include "core/files/output_file.h"

namespace backreel {
namespace detail {

PathLock::PathLock(const FileChecks& check, Purpose purpose) : lock_path_(without_links(check)) {
  const bool waits = purpose == Purpose::save;
  // Named by a hash, since the file's own name may already have the maximum length.
  const std::string name = lock_path_.filename();
  lock_path_.replace_filename(
      message(".backreel-", xxh3(name.data(), name.size()), waits ? ".saving" : ".lock"));
  while (true) {
    const int number = open(lock_path_.c_str(), O_CREAT | O_RDWR | O_CLOEXEC | O_NOFOLLOW, DEFFILEMODE);
    check.call(number >= 0, "write");
    descriptor_ = Descriptor(number);
    if (flock(number, waits ? LOCK_EX : LOCK_EX | LOCK_NB) == 0) {
      // The last holder may have removed this file since it was opened.
      if (is_still_linked()) return;
    } else if (errno != EINTR) {
      check.that(errno != EWOULDBLOCK, "it is in use by another run. Stop that one, or name another file");
      // Some clusters' file systems have no locks, which must not keep a run from saving.
      check.call(errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP, "lock");
      return;
    }
  }
}

PathLock::~PathLock() {
  if (is_still_linked()) unlink(lock_path_.c_str());
  // Closing is not enough where a forked child has a copy.
  flock(descriptor_.number(), LOCK_UN);
}

bool PathLock::is_still_linked() const {
  struct stat held{};
  struct stat named{};
  return fstat(descriptor_.number(), &held) == 0 && stat(lock_path_.c_str(), &named) == 0 &&
         held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

}  // namespace detail

using namespace detail;

FileLock::FileLock(const std::filesystem::path& path)
    : lock_(std::make_shared<PathLock>(FileChecks(Checks("FileLock"), path), PathLock::Purpose::claim)) {}

}  // namespace backreel
