// The library's only use of libzip, so that a program which does not call load_npz takes nothing from it.
#include <backreel/files.h>

#include <zip.h>

#include <algorithm>

#include "core/files/npy.h"
#include "core/files/other_formats.h"

namespace backreel {
namespace {

using namespace detail;

// For one thread, while its archive lives. Sequential reads are fast, and the last byte checks the CRC.
class Member final : public Input {
 public:
  Member(FileChecks check, uint64_t size, zip_t* archive, size_t index)
      : Input(std::move(check), size), archive_(archive), index_(index) {}

  void read(uint64_t offset, void* destination, size_t bytes) const override {
    if (!stream_ || offset < position_) rewind();
    for (std::string skipped; position_ < offset;) {
      skipped.resize(std::min<uint64_t>(offset - position_, kChunkBytes));
      take(skipped.data(), skipped.size());
    }
    take(static_cast<char*>(destination), bytes);
    // libzip compares the CRC when a read finds the end.
    if (char spare = 0; position_ == size()) {
      check().that(take_some(&spare, 1) == 0, "it is damaged: it is longer than the archive says");
    }
  }

 private:
  void rewind() const {
    stream_.reset(zip_fopen_index(archive_, index_, 0));
    if (!stream_) check().fail("cannot unzip it: ", zip_strerror(archive_));
    position_ = 0;
  }

  size_t take_some(char* destination, size_t bytes) const {
    const zip_int64_t count = zip_fread(stream_.get(), destination, std::min(bytes, kChunkBytes));
    if (count < 0) check().fail("it is damaged: ", zip_file_strerror(stream_.get()));
    position_ += count;
    return count;
  }

  void take(char* destination, size_t bytes) const {
    for (size_t done = 0; done < bytes;) {
      const size_t count = take_some(destination + done, bytes - done);
      check().that(count > 0, "it is damaged: it is shorter than the archive says");
      done += count;
    }
  }

  zip_t* archive_;
  size_t index_;
  mutable std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> stream_{nullptr, zip_fclose};
  mutable uint64_t position_ = 0;
};

zip_t* open_archive(const InputFile& file) {
  const bool is_zip = starts_like_zip(file);
  if (!is_zip) refuse_known_format(file);
  file.check().that(is_zip, "it is not an npz file, which is a zip archive");
  int code = 0;
  if (zip_t* archive = zip_open(file.check().path().c_str(), ZIP_RDONLY, &code)) return archive;
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  const std::string cause = zip_error_strerror(&error);
  zip_error_fini(&error);
  file.check().fail("it is truncated or damaged: ", cause);
}

class ZipArchive {
 public:
  // The members' sizes decide what is allocated, so they are checked against the file's real size.
  explicit ZipArchive(const InputFile& file)
      : check_(file.check()), archive_(open_archive(file), zip_discard) {
    constexpr uint64_t kBestDeflateRatio = 1032;
    uint64_t unclaimed = file.size();
    for (zip_int64_t i = 0; i < zip_get_num_entries(archive_.get(), 0); ++i) {
      zip_stat_t member;
      if (zip_stat_index(archive_.get(), i, 0, &member) != 0) {
        check_.fail("it is damaged: ", zip_strerror(archive_.get()));
      }
      const std::string name = quote(member.name);
      const bool is_deflated = member.comp_method == ZIP_CM_DEFLATE;
      check_.that(is_deflated || member.comp_method == ZIP_CM_STORE, name,
                  " is compressed by another method than NumPy's. Unzip it, and load the npy files inside");
      check_.that(member.comp_size <= unclaimed, "it is damaged: its members overlap, or run past its end");
      unclaimed -= member.comp_size;
      check_.that(member.size <= member.comp_size * (is_deflated ? kBestDeflateRatio : 1),
                  "it is damaged: ", name, " cannot have ", member.size, " bytes in ", member.comp_size);
      names_.emplace_back(member.name);
      sizes_.push_back(member.size);
    }
  }

  const std::vector<std::string>& names() const { return names_; }

  Member open(size_t member) const {
    return {check_.of(check_.path().native() + "/" + names_[member]), sizes_[member], archive_.get(), member};
  }

 private:
  FileChecks check_;
  std::unique_ptr<zip_t, void (*)(zip_t*)> archive_;
  std::vector<std::string> names_;
  std::vector<uint64_t> sizes_;
};

// Each array's member, by the array's name.
std::map<std::string, size_t> arrays_in(const InputFile& file, const ZipArchive& archive) {
  constexpr std::string_view kEnding = ".npy";
  std::map<std::string, size_t> members;
  for (size_t member = 0; member < archive.names().size(); ++member) {
    const std::string& name = archive.names()[member];
    // What zipping a folder adds.
    if (name.ends_with('/') || name.starts_with("__MACOSX/") || name.ends_with(".DS_Store")) continue;
    file.check().that(!name.ends_with("data.pkl"), kTorchAdvice);
    file.check().that(name.ends_with(kEnding), "it holds ", quote(name), ", which is not an npy file");
    const bool is_new = members.emplace(name.substr(0, name.size() - kEnding.size()), member).second;
    file.check().that(is_new, "the name ", quote(name), " is repeated");
  }
  return members;
}

}  // namespace

TensorMap load_npz(const std::filesystem::path& path, Device device) {
  const FileCall call("load_npz");
  const InputFile file(call.checks_for(path));
  const ZipArchive archive(file);
  const std::map<std::string, size_t> members = arrays_in(file, archive);
  for (const auto& [name, member] : members) read_loadable_npy_header(archive.open(member));
  TensorMap result;
  for (const auto& [name, member] : members) result[name] = read_npy(archive.open(member), device);
  return result;
}

}  // namespace backreel
