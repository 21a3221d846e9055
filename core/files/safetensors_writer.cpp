#include "files/safetensors_writer.h"

#include <algorithm>
#include <iomanip>
#include <set>

#include "copy.h"
#include "files/elements.h"
#include "files/safetensors_header.h"
#include "files/shard_index.h"

namespace backreel {
namespace detail {
namespace {

namespace fs = std::filesystem;

using Names = std::set<std::string>;

void check_defined(const FileChecks& check, const TensorMap& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined()) check.fail("tensor ", quote(name), " is undefined");
  }
}

std::vector<TensorMap> cut_into_shards(const TensorMap& tensors, uint64_t most_bytes) {
  std::vector<TensorMap> shards(1);
  uint64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) {
    if (!shards.back().empty() && bytes + byte_count(tensor) > most_bytes) {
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

// Hugging Face's, unless one of those is taken: whichever index names it must stay whole.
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
  file.write(format_safetensors_header(check, ordered, metadata));
  for (const auto& [name, tensor] : ordered) write_elements(file, tensor);
  file.commit();
}

}  // namespace detail

using namespace detail;

void save_safetensors(const std::filesystem::path& path, const TensorMap& tensors,
                      const SafetensorsOptions& options) {
  const FileCall call("save_safetensors");
  const FileChecks check = call.checks_for(path);
  if (path.native().ends_with(kIndexEnding)) return write_sharded(check, tensors, options);
  check.that(!options.max_shard_bytes,
             "max_shard_bytes needs the path of an index, such as model.safetensors.index.json");
  write_safetensors(check, tensors, options.metadata);
}

}  // namespace backreel
