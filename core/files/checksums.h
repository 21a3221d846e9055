#pragma once

#include <span>

#include "core/files/safetensors_header.h"

// The checksums of a checkpoint, as the manual describes them. Every later release must accept these.
namespace backreel::detail {

inline constexpr const char* kVersionKey = "backreel/version";
// A file with this version in its metadata has checksums, whichever call saves or loads it.
inline constexpr const char* kChecksummedVersion = "2";
inline constexpr const char* kChecksumsName = "backreel/checksums";

bool needs_checksums(const Metadata& metadata);

// A streaming checksum: the hash of the blocks' hashes, so that threads can hash blocks in parallel.
class Checksum {
 public:
  void add(const void* bytes, size_t count);
  uint64_t finish();

 private:
  std::vector<uint64_t> hashes_;
  std::string unfinished_block_;
};

struct FileRange {
  const Input* file;
  uint64_t offset, bytes;
};

std::vector<uint64_t> checksums_of(std::span<const FileRange> ranges);

// Covers a header's contents, not its JSON text. `tensors` leaves out the checksums' own tensor.
uint64_t header_checksum(const std::map<std::string, StoredTensor>& tensors, const Metadata& metadata);

// Takes the checksums' tensor out of a header that has or needs one, and gives each other entry its own.
// Throws unless the header matches.
void adopt_checksums(const Input& file, SafetensorsHeader& header);

[[noreturn]] void fail_checksum(const FileChecks& check, const std::string& what);

}  // namespace backreel::detail
