#include "tools/check/source.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "core/files/npy_header.h"
#include "core/files/other_formats.h"
#include "core/files/shard_index.h"
#include "core/tensor/copy.h"

namespace checker {
namespace {

namespace fs = std::filesystem;
using br::detail::FileChecks;
using br::detail::InputFile;

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

bool is_npy_file(const FileChecks& check) {
  const InputFile file(check);
  return file.read_up_to(0, br::detail::kNpyMagic.size()) == br::detail::kNpyMagic ||
         (lower_case(check.path().extension()) == ".npy" && !br::detail::starts_like_safetensors(file));
}

// Scripts, sources, notes, pictures, and what tools leave behind. `name` is in lower case.
bool is_unrelated(const fs::path& name) {
  static const std::set<std::string> kNames{"readme",      "license",  "makefile",
                                            "__pycache__", "__macosx", "thumbs.db"};
  static const std::set<std::string> kExtensions{
      ".py",  ".pyc",  ".ipynb", ".sh",  ".c",   ".cc",  ".cpp", ".cu",        ".cuh",
      ".h",   ".hpp",  ".ptx",   ".md",  ".rst", ".txt", ".log", ".json",      ".yaml",
      ".yml", ".toml", ".ini",   ".png", ".jpg", ".svg", ".pdf", ".identifier"};
  return kNames.contains(name) || kExtensions.contains(name.extension());
}

}  // namespace

bool is_loadable(const br::StoredTensor& stored) {
  return stored.dtype && stored.shape.size() <= br::Shape::kMaxRank;
}

std::string quoted_list(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + quote(name);
  return text;
}

Source::Source(const fs::path& path, const std::optional<br::TensorMap>& tensors) : check_(kChecks, path) {
  if (tensors) {
    hold(*tensors);
    return;
  }
  if (std::error_code error; fs::is_directory(path, error)) {
    list_folder();
  } else if (is_npy_file(check_)) {
    npy_files_["array"] = path;
  } else if (br::detail::starts_like_zip(InputFile(check_))) {
    hold(br::load_npz(path));
    return;
  }
  if (npy_files_.empty()) safetensors_.emplace(path);
  for (const auto& [name, file] : npy_files_) {
    arrays_[name] = br::detail::read_npy_header(InputFile({kChecks, file})).stored;
  }
}

void Source::hold(const br::TensorMap& tensors) {
  for (const auto& [name, tensor] : tensors) {
    held_[name] = br::detail::dense(tensor.detach(), tensor.dtype(), br::Device::cpu());
    arrays_[name] = {message(tensor.dtype()),
                     tensor.dtype(),
                     {tensor.shape().begin(), tensor.shape().end()},
                     br::detail::byte_count(tensor)};
  }
}

void Source::list_folder() {
  std::error_code error;
  std::set<std::string> shards;
  fs::path index;
  for (fs::directory_iterator next(check_.path(), error), end; next != end; next.increment(error)) {
    const fs::path& path = next->path();
    const std::string name = path.filename();
    if (name.starts_with('.')) continue;
    if (lower_case(path.extension()) == ".npy") {
      const auto [entry, is_new] = npy_files_.emplace(path.stem(), path);
      check_.that(is_new, quote(name), " and ", quote(entry->second.filename().native()), " name one tensor");
    } else if (path.extension() == ".safetensors") {
      shards.insert(name);
    } else if (name.ends_with(".safetensors.index.json")) {
      index = path;
    } else {
      unread_.push_back(name);
    }
  }
  check_.call(error, "list");
  const bool has_safetensors = !shards.empty();
  if (has_safetensors && !index.empty()) {
    for (const auto& [name, shard] : br::detail::read_shard_index(InputFile(check_.of(index)))) {
      shards.erase(shard);
    }
    unread_.insert(unread_.end(), shards.begin(), shards.end());
  }
  std::ranges::sort(unread_);
  // A model's folder also holds its tokenizer, and its weights in other formats.
  if (!has_safetensors) refuse_unread_tensors();
  check_.that(npy_files_.empty() == has_safetensors,
              "the folder must hold npy files or safetensors files, but holds ",
              has_safetensors ? "both" : "neither");
}

void Source::refuse_unread_tensors(const std::vector<std::string>& wanted) const {
  std::vector<std::string> refused;
  for (const std::string& file : unread_) {
    const std::string name = lower_case(file);
    const std::string stem(name.begin(), std::ranges::find(name, '.'));
    if (!is_unrelated(name) || (std::ranges::count(wanted, stem) > 0 && !tensors().contains(stem))) {
      refused.push_back(file);
    }
  }
  check_.that(
      refused.empty(), quoted_list(refused),
      " may hold tensors, but would not be read. Save each with numpy.save, or move it out of the folder");
}

Tensor Source::load(const std::string& name) const {
  if (held_.contains(name)) return held_.at(name);
  return safetensors_ ? safetensors_->load(name) : br::load_npy(npy_files_.at(name));
}

}  // namespace checker
