#pragma once

#include "core/files/input_file.h"

// The index.json of a sharded model.
namespace backreel::detail {

// From a tensor's name to its shard's, which is a path that stays within the index's folder.
using ShardIndex = std::map<std::string, std::string>;

inline constexpr std::string_view kIndexEnding = "index.json";

ShardIndex read_shard_index(const InputFile& file);
std::string format_shard_index(const FileChecks& check, const ShardIndex& index, uint64_t total_bytes);

}  // namespace backreel::detail
