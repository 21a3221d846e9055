#include "core/files/path_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>

#include "core/cpu/hash.h"
#include "core/files/output_file.h"

namespace backreel {
namespace detail {

PathLock::PathLock(const FileChecks& check, Purpose purpose) : place_(without_links(check)) {
  const bool waits = purpose == Purpose::save;
  // By its hash, since the name may be as long as one can be.
  const std::string name = place_.filename();
  place_.replace_filename(message(".backreel-", xxh3(name.data(), name.size()), waits ? ".saving" : ".lock"));
  while (true) {
    const int number = open(place_.c_str(), O_CREAT | O_RDWR | O_CLOEXEC | O_NOFOLLOW, DEFFILEMODE);
    check.call(number >= 0, "write");
    descriptor_ = Descriptor(number);
    if (flock(number, waits ? LOCK_EX : LOCK_EX | LOCK_NB) == 0) {
      // The last holder may have removed this file since it was opened.
      if (is_in_place()) return;
    } else if (errno != EINTR) {
      check.that(errno != EWOULDBLOCK, "it is in use by another run. Stop that one, or name another file");
      // Some clusters' file systems have no locks, which must not keep a run from saving.
      check.call(errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP, "lock");
      return;
    }
  }
}

PathLock::~PathLock() {
  if (is_in_place()) unlink(place_.c_str());
  // Closing is not enough where a forked child has a copy.
  flock(descriptor_.number(), LOCK_UN);
}

bool PathLock::is_in_place() const {
  struct stat held{};
  struct stat named{};
  return fstat(descriptor_.number(), &held) == 0 && stat(place_.c_str(), &named) == 0 &&
         held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

}  // namespace detail

using namespace detail;

FileLock::FileLock(const std::filesystem::path& path)
    : lock_(std::make_shared<PathLock>(FileChecks(Checks("FileLock"), path), PathLock::Purpose::claim)) {}

}  // namespace backreel
