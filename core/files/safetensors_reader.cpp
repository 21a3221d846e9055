#include "files/safetensors_reader.h"

#include "files/elements.h"
#include "files/other_formats.h"
#include "files/shard_index.h"
#include "tensor_impl.h"

namespace backreel {
namespace detail {
namespace {

namespace fs = std::filesystem;

// The path itself or, of a folder, the one model in it.
fs::path model_at(const FileChecks& check) {
  std::error_code error;
  if (!fs::is_directory(check.path(), error)) return check.path();
  std::vector<fs::path> indexes;
  std::vector<fs::path> files;
  for (fs::directory_iterator next(check.path(), error), end; next != end; next.increment(error)) {
    const std::string name = next->path().filename();
    if (name.starts_with('.')) continue;
    if (name == kIndexEnding || name.ends_with(".safetensors.index.json")) indexes.push_back(next->path());
    if (name.ends_with(".safetensors")) files.push_back(next->path());
  }
  check.call(error, "list");
  const std::vector<fs::path>& models = indexes.empty() ? files : indexes;
  check.that(models.size() == 1, "it is a folder with ", files.size(), " safetensors files and ",
             indexes.size(), " indexes of shards. Name one file");
  return models[0];
}

}  // namespace

SafetensorsReader::SafetensorsReader(const FileChecks& check) : check_(check.of(model_at(check))) {
  InputFile given(check_);
  if (check_.path().extension() == ".json" && !starts_like_safetensors(given)) {
    open_shards(given);
    return;
  }
  const InputFile& file = files_.emplace_back(std::move(given));
  SafetensorsHeader header = read_safetensors_header(file);
  for (const auto& [name, entry] : header.entries) add(name, file, entry);
  metadata_ = std::move(header.metadata);
}

void SafetensorsReader::open_shards(const InputFile& index_file) {
  std::map<std::string, std::vector<std::string>> names_by_shard;
  for (const auto& [name, shard] : read_shard_index(index_file)) names_by_shard[shard].push_back(name);
  for (const auto& [shard, names] : names_by_shard) {
    const InputFile& file = files_.emplace_back(check_.of(check_.path().parent_path() / shard));
    SafetensorsHeader header = read_safetensors_header(file);
    for (const std::string& name : names) {
      const auto found = header.entries.find(name);
      if (found == header.entries.end()) {
        check_.fail("it puts tensor ", quote(name), " in the shard ", quote(shard), ", which lacks it");
      }
      add(name, file, found->second);
    }
    metadata_.merge(header.metadata);
  }
}

void SafetensorsReader::add(const std::string& name, const InputFile& file,
                            const SafetensorsHeader::Entry& entry) {
  tensors_[name] = entry.stored;
  places_[name] = {&file, entry.offset};
}

std::pair<Shape, DType> SafetensorsReader::loadable(const std::string& name) const {
  const std::string what = "tensor " + quote(name);
  const auto found = tensors_.find(name);
  check_.that(found != tensors_.end(), "it has no ", what);
  const StoredTensor& stored = found->second;
  if (!stored.dtype) {
    check_.fail(what, " has the dtype ", quote(stored.stored_dtype),
                ", which backreel lacks. SafetensorsFile loads the others by name");
  }
  return {loadable_shape(check_, what, stored.shape), *stored.dtype};
}

Tensor SafetensorsReader::load(const std::string& name, Device device) const {
  const auto [shape, dtype] = loadable(name);
  Tensor result = allocate(shape, dtype, device, Fit::exact);
  read_into(name, result);
  return result;
}

TensorMap SafetensorsReader::load_all(Device device) const {
  for (const auto& [name, stored] : tensors_) loadable(name);
  TensorMap result;
  for (const auto& [name, stored] : tensors_) result[name] = load(name, device);
  return result;
}

void SafetensorsReader::read_into(const std::string& name, const Tensor& destination) const {
  const auto [file, offset] = places_.at(name);
  read_elements(*file, offset, destination);
}

void SafetensorsReader::check_readable(const std::string& name) const {
  const auto [file, offset] = places_.at(name);
  read_through(*file, offset, tensors_.at(name).bytes);
}

}  // namespace detail

using namespace detail;

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : reader_(std::make_shared<SafetensorsReader>(FileChecks(Checks("SafetensorsFile"), path))) {}

const std::map<std::string, StoredTensor>& SafetensorsFile::tensors() const { return reader_->tensors(); }

const Metadata& SafetensorsFile::metadata() const { return reader_->metadata(); }

Tensor SafetensorsFile::load(const std::string& name, Device device) const {
  const FileCall call("SafetensorsFile::load");
  return reader_->load(name, device);
}

TensorMap load_safetensors(const std::filesystem::path& path, Device device) {
  const FileCall call("load_safetensors");
  return SafetensorsReader(call.checks_for(path)).load_all(device);
}

}  // namespace backreel
