#include "source.h"

#include "files/npy_header.h"
#include "files/other_formats.h"

namespace checker {
namespace {

namespace fs = std::filesystem;
using br::detail::FileChecks;
using br::detail::InputFile;

std::map<std::string, fs::path> npy_files_at(const FileChecks& check) {
  std::error_code error;
  if (!fs::is_directory(check.path(), error)) {
    const InputFile file(check);
    const bool is_npy = file.read_up_to(0, br::detail::kNpyMagic.size()) == br::detail::kNpyMagic ||
                        (check.path().extension() == ".npy" && !br::detail::starts_like_safetensors(file));
    if (is_npy) return {{"array", check.path()}};
    return {};
  }
  std::map<std::string, fs::path> files;
  bool has_safetensors = false;
  for (fs::directory_iterator next(check.path(), error), end; next != end; next.increment(error)) {
    const fs::path& path = next->path();
    if (path.filename().native().starts_with('.')) continue;
    if (path.extension() == ".npy") files[path.stem()] = path;
    has_safetensors = has_safetensors || path.extension() == ".safetensors";
  }
  check.call(error, "list");
  check.that(files.empty() == has_safetensors,
             "the folder must hold npy files or safetensors files, but holds ",
             has_safetensors ? "both" : "neither");
  return files;
}

}  // namespace

Source::Source(const fs::path& path) : npy_files_(npy_files_at({kChecks, path})) {
  if (npy_files_.empty()) safetensors_.emplace(path);
  for (const auto& [name, file] : npy_files_) {
    arrays_[name] = br::detail::read_npy_header(InputFile({kChecks, file})).stored;
  }
}

Tensor Source::load(const std::string& name) const {
  return safetensors_ ? safetensors_->load(name) : br::load_npy(npy_files_.at(name));
}

}  // namespace checker
