#include "core/files/shard_index.h"

#include "core/files/json.h"
#include "core/files/other_formats.h"

namespace backreel::detail {
namespace {

// By the name alone. Links are followed, as the Hugging Face cache is made of them.
bool stays_in_folder(const std::string& name) {
  return !name.empty() && !name.starts_with('/') && name.find('\0') == std::string::npos &&
         ("/" + name + "/").find("/../") == std::string::npos;
}

}  // namespace

ShardIndex read_shard_index(const InputFile& file) {
  refuse_known_format(file);
  const FileChecks& check = file.check();
  std::optional<ShardIndex> index;
  walk_json(file, 0, file.size(), [&](JsonPath path, const JsonValue& value) {
    if (path.empty() || path[0] != "weight_map") return;
    check.that(value.kind == (index ? JsonValue::Kind::string : JsonValue::Kind::object),
               "its weight_map must map tensors' names to shards' names");
    if (!index) {
      index.emplace();
    } else if (stays_in_folder(value.text)) {
      index->emplace(path[1], value.text);
    } else {
      check.fail("the shard ", quote(value.text), " is not a file within the index's folder");
    }
  });
  if (!index) check.fail("it has no weight_map, so it is not the index of a sharded model");
  return std::move(*index);
}

std::string format_shard_index(const FileChecks& check, const ShardIndex& index, uint64_t total_bytes) {
  std::string lines;
  for (const auto& [tensor, shard] : index) {
    lines += lines.empty() ? "    " : ",\n    ";
    lines += checked_json_string(check, tensor) + ": " + checked_json_string(check, shard);
  }
  std::string text = message("{\n  \"metadata\": {\"total_size\": ", total_bytes, "},\n  \"weight_map\": {\n",
                             lines, "\n  }\n}\n");
  check.that(text.size() <= kMaxHeaderBytes, "the index would take ", text.size(),
             " bytes, over the limit of 100 MB");
  return text;
}

}  // namespace backreel::detail
