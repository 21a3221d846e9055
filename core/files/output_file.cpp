#include "core/files/output_file.h"

#include <fcntl.h>
#include <sys/random.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>

namespace backreel::detail {
namespace {

namespace fs = std::filesystem;

// The existing file's permissions, if any. Throws if it is not writable, which a rename would ignore.
std::optional<mode_t> permissions_to_keep(const FileChecks& check, const fs::path& target) {
  struct stat status{};
  if (stat(target.c_str(), &status) != 0) {
    check.call(errno == ENOENT, "write");
    return std::nullopt;
  }
  check.that(!S_ISDIR(status.st_mode), "it is a folder, not a file");
  check.that(S_ISREG(status.st_mode), "it is a pipe or a device, which a save cannot replace");
  check.call(access(target.c_str(), W_OK) == 0, "write");
  return status.st_mode & ACCESSPERMS;
}

std::string unused_name(const FileChecks& check) {
  uint64_t number = 0;
  check.call(getentropy(&number, sizeof(number)) == 0, "write");
  return message(".backreel-", number, ".partial");
}

}  // namespace

fs::path without_links(const FileChecks& check) {
  constexpr int kMaxLinks = 40;
  std::error_code error;
  fs::path place = fs::absolute(check.path(), error);
  check.call(error, "write");
  for (int links = 0; links < kMaxLinks && fs::is_symlink(place, error); ++links) {
    place = place.parent_path() / fs::read_symlink(place, error);
  }
  return place;
}

// An O_TMPFILE vanishes with its process, so a kill leaves nothing behind.
OutputFile::OutputFile(FileChecks check)
    : check_(std::move(check)),
      target_(without_links(check_)),
      temporary_(target_.parent_path() / unused_name(check_)) {
  const std::optional<mode_t> permissions = permissions_to_keep(check_, target_);
  const mode_t mode = permissions.value_or(DEFFILEMODE);
  if (tries_unnamed_files) {
    descriptor_ = Descriptor(open(target_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
  }
  if (!descriptor_.is_open() || access(link_to_descriptor().c_str(), F_OK) != 0) {
    const int number = open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
    check_.call(number >= 0, "write");
    descriptor_ = Descriptor(number);
    temporary_exists_ = true;
  }
  // The umask may have taken some away. A file system without permissions refuses, which does no harm.
  if (permissions) fchmod(descriptor_.number(), *permissions);
}

OutputFile::~OutputFile() {
  if (temporary_exists_) unlink(temporary_.c_str());
}

std::string OutputFile::link_to_descriptor() const { return message("/proc/self/fd/", descriptor_.number()); }

void OutputFile::write(const void* source, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count =
        ::write(descriptor_.number(), static_cast<const std::byte*>(source) + done, bytes - done);
    if (count < 0 && errno == EINTR) continue;
    check_.call(count >= 0, "write");
    done += count;
  }
  // Starts writeback without waiting, so that the disk works while the rest is prepared.
  constexpr uint64_t kWritebackBytes = uint64_t{16} << 20U;
  written_ += bytes;
  if (const uint64_t end = written_ / kWritebackBytes * kWritebackBytes; end > written_back_) {
    sync_file_range(descriptor_.number(), static_cast<off_t>(written_back_),
                    static_cast<off_t>(end - written_back_), SYNC_FILE_RANGE_WRITE);
    written_back_ = end;
  }
}

void OutputFile::commit() {
  check_.call(fsync(descriptor_.number()) == 0, "write");
  if (!temporary_exists_) {
    const std::string link = link_to_descriptor();
    check_.call(linkat(AT_FDCWD, link.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) == 0,
                "write");
    temporary_exists_ = true;
  }
  check_.call(std::rename(temporary_.c_str(), target_.c_str()) == 0, "replace");
  temporary_exists_ = false;
  // So that the new name outlasts a power cut. Not every folder can be opened or flushed.
  const Descriptor folder(open(target_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.is_open()) check_.call(fsync(folder.number()) == 0 || errno == EINVAL, "flush the folder of");
}

}  // namespace backreel::detail
