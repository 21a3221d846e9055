#include "core/files/safetensors_reader.h"

#include <algorithm>
#include <array>

#include "core/cpu/tasks.h"
#include "core/files/other_formats.h"
#include "core/files/shard_index.h"
#include "core/tensor/tensor_impl.h"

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

// The path itself or, for a folder, the one model in it.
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
  const auto has_own_index = [&](const fs::path& file) {
    return fs::exists(file.native() + ".index.json", error);
  };
  check.that(models.size() == 1 && std::ranges::none_of(files, has_own_index), "it is a folder with ",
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
  locations_[name] = {&file, entry.offset, entry.stored.bytes, entry.encoding, entry.checksum};
  has_checksums_ = has_checksums_ || entry.checksum.has_value();
}

Encoding SafetensorsReader::encoding_of(const std::string& name) const {
  const std::optional<Encoding>& encoding = locations_.at(name).encoding;
  if (encoding) return *encoding;
  check_.fail("tensor ", quote(name), " has the dtype ", quote(tensors_.at(name).stored_dtype),
              ", which this release does not know. SafetensorsFile loads the others by name");
}

std::pair<Shape, DType> SafetensorsReader::loadable(const std::string& name) const {
  const std::string what = "tensor " + quote(name);
  const auto found = tensors_.find(name);
  check_.that(found != tensors_.end(), "it has no ", what);
  const StoredTensor& stored = found->second;
  const DType dtype = encoding_of(name).dtype;
  std::vector<int64_t> shape = stored.shape;
  // Packed elements come as their bytes, and complex ones as pairs.
  if (!stored.dtype && dtype == u8) shape = {static_cast<int64_t>(stored.bytes)};
  if (!stored.dtype && dtype == f32) shape.push_back(2);
  return {loadable_shape(check_, what, shape), dtype};
}

Tensor SafetensorsReader::load(const std::string& name, Device device) const {
  const auto [shape, dtype] = loadable(name);
  const TensorMap result{{name, allocate(shape, dtype, device, Fit::exact)}};
  verify(result);
  read_into(result);
  return result.at(name);
}

TensorMap SafetensorsReader::load_all(Device device) const {
  for (const auto& [name, stored] : tensors_) loadable(name);
  TensorMap result;
  for (const auto& [name, stored] : tensors_) {
    const auto [shape, dtype] = loadable(name);
    result[name] = allocate(shape, dtype, device, Fit::exact);
  }
  verify(result);
  read_into(result);
  return result;
}

std::vector<SafetensorsReader::Located> SafetensorsReader::in_file_order(const TensorMap& tensors) const {
  std::vector<Located> result;
  for (const auto& named : tensors) result.emplace_back(&locations_.at(named.first), &named);
  std::ranges::sort(result, {},
                    [](const Located& one) { return std::pair(one.first->file, one.first->offset); });
  return result;
}

void SafetensorsReader::verify(const TensorMap& tensors) const {
  if (!has_checksums_) return;
  std::vector<Located> checked = in_file_order(tensors);
  std::erase_if(checked, [](const Located& one) { return !one.first->checksum; });
  std::vector<FileRange> ranges(checked.size());
  std::ranges::transform(checked, ranges.begin(), [](const Located& one) { return one.first->range(); });
  const std::vector<uint64_t> found = checksums_of(ranges);
  for (size_t i = 0; i < checked.size(); ++i) {
    const auto [location, named] = checked[i];
    if (found[i] != location->checksum) {
      fail_checksum(location->file->check(), "tensor " + quote(named->first));
    }
  }
}

void SafetensorsReader::check_readable(const TensorMap& tensors) const {
  for (const auto& [location, named] : in_file_order(tensors)) {
    if (!location->checksum) location->file->check_readable(location->offset, location->bytes);
  }
}

// Tensors that need no conversion are read in chunks, in one parallel region with no barrier between them.
void SafetensorsReader::read_into(const TensorMap& destinations) const {
  std::vector<std::pair<FileRange, std::byte*>> chunks;
  uint64_t total_bytes = 0;
  for (const auto& [location, named] : in_file_order(destinations)) {
    const auto& [name, tensor] = *named;
    const Encoding encoding = encoding_of(name);
    const bool is_verbatim = encoding.element == Element::plain && encoding.dtype != boolean;
    if (!is_verbatim || !is_dense_on_cpu(tensor) || tensor.dtype() != encoding.dtype) {
      read_elements(*location->file, location->offset, tensor, encoding);
      continue;
    }
    ask_for_huge_pages(tensor);
    total_bytes += location->bytes;
    for (uint64_t done = 0; done < location->bytes; done += Input::kChunkBytes) {
      const uint64_t bytes = std::min<uint64_t>(location->bytes - done, Input::kChunkBytes);
      chunks.emplace_back(FileRange{location->file, location->offset + done, bytes},
                          static_cast<std::byte*>(tensor.raw_data()) + done);
    }
  }
  cpu::share_tasks(std::ssize(chunks), Input::threads_for(total_bytes), [&](cpu::Tasks& tasks) {
    while (const auto task = tasks.next()) {
      const auto& [range, destination] = chunks[*task];
      range.file->read(range.offset, destination, range.bytes);
    }
  });
}

void SafetensorsReader::for_each_piece(const std::string& name, const Tensor& tensor,
                                       const PieceVisitor& visit) const {
  const Location& location = locations_.at(name);
  read_pieces(*location.file, location.offset, tensor, encoding_of(name), visit);
}

bool SafetensorsReader::stores_alike(const std::string& name, const std::string& other) const {
  const auto checksum_at = [](const Location& location) {
    return location.checksum ? *location.checksum : checksums_of(std::array{location.range()})[0];
  };
  return tensors_.at(name).stored_dtype == tensors_.at(other).stored_dtype &&
         checksum_at(locations_.at(name)) == checksum_at(locations_.at(other));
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
