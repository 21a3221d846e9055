#include "core/files/input_file.h"

#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>

#include <cerrno>

#include "core/cpu/parallel.h"
#include "core/cpu/tasks.h"

namespace backreel::detail {

int Input::threads_for(uint64_t bytes) { return bytes > kChunkBytes ? cpu::available_threads() : 1; }

// Without O_NONBLOCK, opening a pipe would wait for a writer.
InputFile::InputFile(FileChecks check)
    : Input(std::move(check), 0),
      descriptor_(open(check_.path().c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  check_.call(descriptor_.is_open() && fstat(descriptor_.number(), &status) == 0, "read");
  check_.that(!S_ISDIR(status.st_mode), "it is a folder, not a file");
  check_.that(S_ISREG(status.st_mode), "it is a pipe or a device. Copy its contents to a file first");
  size_ = status.st_size;
}

// Much of the time goes into the destination's page faults, which threads can take in parallel.
void InputFile::read(uint64_t offset, void* destination, size_t bytes) const {
  cpu::parallel_for(static_cast<int64_t>(bytes), kChunkBytes, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const ssize_t count = pread(descriptor_.number(), static_cast<std::byte*>(destination) + begin,
                                  end - begin, static_cast<off_t>(offset + begin));
      if (count < 0 && errno == EINTR) continue;
      check_.call(count >= 0, "read");
      check_.that(count > 0, "it was truncated while it was being read");
      begin += count;
    }
  });
}

// posix_fadvise allocates page cache before it returns, so the calls are spread over threads.
void InputFile::prefetch(uint64_t offset, size_t bytes) const {
  // Linux caps the readahead of one call.
  constexpr int64_t kStep = int64_t{128} << 10U;
  cpu::parallel_for(static_cast<int64_t>(bytes), kChunkBytes, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kStep) {
      posix_fadvise(descriptor_.number(), static_cast<off_t>(offset + begin), kStep, POSIX_FADV_WILLNEED);
    }
  });
}

std::string Input::read_up_to(uint64_t offset, size_t bytes) const {
  std::string text(std::min(bytes, size_ - std::min(offset, size_)), '\0');
  read(offset, text.data(), text.size());
  return text;
}

// sendfile to /dev/null copies nothing. Plain reads cover whatever it leaves, and report the error.
void InputFile::check_readable(uint64_t offset, uint64_t bytes) const {
  const Descriptor sink(open("/dev/null", O_WRONLY | O_CLOEXEC));
  auto next = static_cast<off_t>(offset);
  const auto end = static_cast<off_t>(offset + bytes);
  while (next < end && sendfile(sink.number(), descriptor_.number(), &next, end - next) > 0) {
  }
  while (next < end) next += std::ssize(read_up_to(next, std::min<size_t>(end - next, kChunkBytes)));
}

void Input::check_header(uint64_t offset, uint64_t bytes) const {
  check_.that(bytes <= kMaxHeaderBytes, "its header would take ", bytes,
              " bytes, over the limit of 100 MB. It is damaged, or in another format");
  check_.that(offset + bytes <= size_, "it is truncated: its header ends at byte ", offset + bytes,
              ", but the file has ", size_);
}

}  // namespace backreel::detail
