#pragma once

#include "core/files/encoding.h"
#include "core/files/input_file.h"

// A safetensors file is 8 bytes that give the header's length, that header in JSON, and the tensors' bytes.
namespace backreel::detail {

struct SafetensorsHeader {
  struct Entry {
    StoredTensor stored;
    uint64_t offset = 0;               // From the start of the file.
    std::optional<Encoding> encoding;  // Nothing if the dtype is unknown.
    std::optional<uint64_t> checksum = {};
  };

  std::map<std::string, Entry> entries;
  Metadata metadata;
};

// Throws unless it is well formed, matches any checksum, and its tensors fill the rest of the file exactly.
SafetensorsHeader read_safetensors_header(const InputFile& file);

// As the header would describe it.
StoredTensor as_stored(const Tensor& tensor);

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

// The header with its length prefix, for tensors whose bytes follow in this order.
std::string format_safetensors_header(const FileChecks& check, const NamedTensors& tensors,
                                      const Metadata& metadata);

}  // namespace backreel::detail
