#include "files/safetensors_reader.h"

#include <algorithm>

#include "copy.h"
#include "cpu/parallel.h"
#include "files/elements.h"
#include "files/other_formats.h"
#include "files/shard_index.h"
#include "tensor_impl.h"

namespace backreel {
namespace detail {
namespace {

namespace fs = std::filesystem;

// A model's folder often has the same weights in other formats, with indexes of their own.
bool is_index_name(const std::string& name) {
  if (name == kIndexEnding) return true;
  const fs::path format = fs::path(name).stem().stem().extension();
  return name.ends_with(".index.json") && format != ".bin" && format != ".h5" && format != ".msgpack";
}

bool is_one_of_several_shards(const std::string& name) {
  return name.find("-of-0") != std::string::npos && name.find("-of-00001.") == std::string::npos;
}

// The path itself or, of a folder, the one model in it.
fs::path model_at(const FileChecks& check) {
  std::error_code error;
  if (!fs::is_directory(check.path(), error)) return check.path();
  std::vector<fs::path> indexes;
  std::vector<fs::path> files;
  for (fs::directory_iterator next(check.path(), error), end; next != end; next.increment(error)) {
    const std::string name = next->path().filename();
    if (name.starts_with('.')) continue;
    if (is_index_name(name)) indexes.push_back(next->path());
    if (name.ends_with(".safetensors")) files.push_back(next->path());
  }
  check.call(error, "list");
  const std::vector<fs::path>& models = indexes.empty() ? files : indexes;
  const auto rivals_index = [&](const fs::path& file) {
    return fs::exists(file.native() + ".index.json", error);
  };
  check.that(models.size() == 1 && std::ranges::none_of(files, rivals_index), "it is a folder with ",
             files.size(), " safetensors files and ", indexes.size(), " indexes of shards. Name one file");
  check.that(!indexes.empty() || !is_one_of_several_shards(models[0].filename()),
             "it is a folder with one shard, ", quote(models[0].filename().native()),
             ", and neither the others nor their index");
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
  read_into({{name, result}});
  return result;
}

TensorMap SafetensorsReader::load_all(Device device) const {
  for (const auto& [name, stored] : tensors_) loadable(name);
  TensorMap result;
  for (const auto& [name, stored] : tensors_) {
    const auto [shape, dtype] = loadable(name);
    result[name] = allocate(shape, dtype, device, Fit::exact);
  }
  read_into(result);
  return result;
}

// In the order of the files, which a disk likes best. Threads share out a large tensor's bytes, and take
// small tensors whole.
void SafetensorsReader::read_into(const TensorMap& destinations) const {
  std::vector<std::pair<Place, const Tensor*>> reads;
  for (const auto& [name, tensor] : destinations) reads.emplace_back(places_.at(name), &tensor);
  std::ranges::sort(reads);
  const auto is_small = [](const auto& read) {
    return is_dense_on_cpu(*read.second) && byte_count(*read.second) <= InputFile::kChunkBytes;
  };
  const auto do_read = [](const auto& read) {
    read_elements(*read.first.file, read.first.offset, *read.second);
  };
  for (auto next = reads.begin(); next != reads.end();) {
    const auto large = std::find_if_not(next, reads.end(), is_small);
    constexpr int64_t kTensorsAtOnce = 16;
    cpu::parallel_for(large - next, kTensorsAtOnce,
                      [&](int64_t begin, int64_t end) { std::for_each(next + begin, next + end, do_read); });
    if (large == reads.end()) break;
    do_read(*large);
    next = large + 1;
  }
}

void SafetensorsReader::check_readable(const std::string& name) const {
  const auto [file, offset] = places_.at(name);
  file->check_readable(offset, tensors_.at(name).bytes);
}

}  // namespace detail

using namespace detail;

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : reader_(std::make_shared<SafetensorsReader>(FileChecks(Checks("SafetensorsFile"), path))) {}

const std::map<std::string, StoredTensor>& SafetensorsFile::tensors() const& { return reader_->tensors(); }

const Metadata& SafetensorsFile::metadata() const& { return reader_->metadata(); }

Tensor SafetensorsFile::load(const std::string& name, Device device) const {
  const FileCall call("SafetensorsFile::load");
  return reader_->load(name, device);
}

TensorMap load_safetensors(const std::filesystem::path& path, Device device) {
  const FileCall call("load_safetensors");
  return SafetensorsReader(call.checks_for(path)).load_all(device);
}

}  // namespace backreel
