#include <backreel/files.h>

#include "core/files/npy.h"
#include "core/files/other_formats.h"
#include "core/files/zip_archive.h"

namespace backreel {
namespace {

using namespace detail;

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

// A file of its own, so that a program which does not call it takes nothing from libzip.
TensorMap load_npz(const std::filesystem::path& path, Device device) {
  const FileCall call("load_npz");
  const InputFile file(call.checks_for(path));
  const ZipArchive archive(file);
  const std::map<std::string, size_t> members = arrays_in(file, archive);
  for (const auto& [name, member] : members) read_loadable_npy_header(*archive.open(member));
  TensorMap result;
  for (const auto& [name, member] : members) result[name] = read_npy(*archive.open(member), device);
  return result;
}

}  // namespace backreel
