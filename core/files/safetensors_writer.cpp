#include "core/files/safetensors_writer.h"

#include <algorithm>
#include <iomanip>
#include <set>

#include "core/files/checksums.h"
#include "core/files/elements.h"
#include "core/files/path_lock.h"
#include "core/files/safetensors_header.h"
#include "core/files/shard_index.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"

namespace backreel {
namespace detail {
namespace {

namespace fs = std::filesystem;

using Names = std::set<std::string>;

void check_defined(const FileChecks& check, const TensorMap& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined()) check.fail("tensor ", quote(name), " is undefined");
  }
  check.that(!tensors.contains(kChecksumsName), "the name ", kChecksumsName, " is a checkpoint's own");
}

std::vector<TensorMap> cut_into_shards(const TensorMap& tensors, uint64_t max_bytes) {
  std::vector<TensorMap> shards(1);
  uint64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) {
    if (!shards.back().empty() && bytes + byte_count(tensor) > max_bytes) {
      shards.emplace_back();
      bytes = 0;
    }
    shards.back()[name] = tensor;
    bytes += byte_count(tensor);
  }
  return shards;
}

// "model-" for model.safetensors.index.json. Two indexes in one folder must not get the same.
std::string shard_prefix(const fs::path& index) {
  constexpr std::string_view kUsualEnding = ".safetensors.index";
  std::string stem = index.stem();
  if (stem.ends_with(kUsualEnding)) stem.resize(stem.size() - kUsualEnding.size());
  return stem + "-";
}

Names shards_in_use(const FileChecks& check) {
  Names shards;
  try {
    for (const auto& [tensor, shard] : read_shard_index(InputFile(check))) {
      shards.insert(fs::path(shard).lexically_normal());
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // There is no old model to keep whole.
  }
  return shards;
}

// Hugging Face's names, unless one exists already: it may belong to a model that must stay whole.
std::vector<std::string> shard_names(const fs::path& folder, const std::string& prefix, size_t count) {
  const auto is_taken = [&](const std::string& name) {
    std::error_code ignored;
    return fs::exists(fs::symlink_status(folder / name, ignored));
  };
  for (int attempt = 1;; ++attempt) {
    std::vector<std::string> names;
    for (size_t number = 1; number <= count; ++number) {
      names.push_back(message(prefix, std::setfill('0'), std::setw(5), number, "-of-", std::setw(5), count,
                              attempt > 1 ? message(".", attempt) : "", ".safetensors"));
    }
    if (std::ranges::none_of(names, is_taken)) return names;
  }
}

void write_sharded(const FileChecks& check, const TensorMap& tensors, const SafetensorsOptions& options) {
  check_defined(check, tensors);
  check.that(!tensors.empty(), "a sharded model needs a tensor, but there is none");
  std::error_code ignored;
  check.that(!fs::is_symlink(check.path(), ignored),
             "it is a link, so its shards would belong in two folders. Save to the path that it leads to");
  // Two savers would choose the same names for their shards, and remove each other's.
  const PathLock lock(check, PathLock::Purpose::save);
  const fs::path folder = check.path().parent_path();
  constexpr uint64_t kDefaultShardBytes = 5'000'000'000;
  const std::vector<TensorMap> shards =
      cut_into_shards(tensors, options.max_shard_bytes.value_or(kDefaultShardBytes));
  const std::string prefix = shard_prefix(check.path());
  const Names old_shards = shards_in_use(check);
  const std::vector<std::string> names = shard_names(folder, prefix, shards.size());

  ShardIndex index;
  uint64_t total_bytes = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    for (const auto& [name, tensor] : shards[i]) {
      index[name] = names[i];
      total_bytes += byte_count(tensor);
    }
  }
  OutputFile index_file(check);
  index_file.write(format_shard_index(check, index, total_bytes));

  size_t written = 0;
  try {
    for (; written < shards.size(); ++written) {
      write_safetensors(check.of(folder / names[written]), shards[written], options.metadata);
    }
  } catch (...) {
    while (written > 0) fs::remove(folder / names[--written], ignored);
    throw;
  }
  index_file.commit();
  // A shard of another name may be part of another model too.
  for (const std::string& shard : old_shards) {
    const bool is_own = shard.starts_with(prefix + "0") && shard.ends_with(".safetensors");
    // A name that the old index had lost may be in use again.
    if (is_own && std::ranges::find(names, shard) == names.end()) fs::remove(folder / shard, ignored);
  }
}

// The checksums come last, in a tensor of their own, so one pass writes the file.
void write_with_checksums(const FileChecks& check, OutputFile& file, const NamedTensors& tensors,
                          const Metadata& metadata) {
  const auto count = std::ssize(tensors) + 1;
  NamedTensors all = tensors;
  all.emplace_back(kChecksumsName, allocate({count, sizeof(uint64_t)}, u8, Device::cpu()));
  file.write(format_safetensors_header(check, all, metadata));
  std::map<std::string, StoredTensor> stored;
  std::map<std::string, uint64_t> by_name;
  for (const auto& [name, tensor] : tensors) {
    Checksum checksum;
    // From a copy, so that the file gets the bytes that were hashed even if another thread changes them.
    copy_bytes(tensor, [&](std::string_view bytes) {
      checksum.add(bytes.data(), bytes.size());
      file.write(bytes);
    });
    by_name[name] = checksum.finish();
    stored[name] = as_stored(tensor);
  }
  std::vector<uint64_t> checksums;
  checksums.reserve(count);
  for (const auto& [name, checksum] : by_name) checksums.push_back(checksum);
  checksums.push_back(header_checksum(stored, metadata));
  file.write(checksums.data(), std::span(checksums).size_bytes());
}

}  // namespace

void write_safetensors(const FileChecks& check, const TensorMap& tensors, const Metadata& metadata) {
  check_defined(check, tensors);
  // The widest elements come first, which aligns each tensor.
  NamedTensors ordered;
  for (const size_t width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (element_size(tensor.dtype()) == width) ordered.emplace_back(name, tensor);
    }
  }
  OutputFile file(check);
  if (needs_checksums(metadata)) {
    write_with_checksums(check, file, ordered, metadata);
  } else {
    file.write(format_safetensors_header(check, ordered, metadata));
    for (const auto& [name, tensor] : ordered) write_elements(file, tensor);
  }
  // Each download has waited for its GPU, so a fault that a kernel left has been thrown by now.
  file.commit();
}

}  // namespace detail

using namespace detail;

void save_safetensors(const std::filesystem::path& path, const TensorMap& tensors,
                      const SafetensorsOptions& options) {
  const FileCall call("save_safetensors");
  const FileChecks check = call.checks_for(path);
  SafetensorsOptions completed = options;
  // transformers can refuse a file that does not say whose layout it has.
  completed.metadata.emplace("format", "pt");
  if (path.native().ends_with(kIndexEnding)) return write_sharded(check, tensors, completed);
  check.that(!options.max_shard_bytes,
             "max_shard_bytes needs the path of an index, such as model.safetensors.index.json");
  write_safetensors(check, tensors, completed.metadata);
}

}  // namespace backreel
