#include "core/files/checksums.h"

#include <algorithm>

#include "core/cpu/hash.h"
#include "core/cpu/parallel.h"
#include "core/cpu/tasks.h"

namespace backreel::detail {
namespace {

// Part of the format. A block that was just read is still in the core's cache.
constexpr size_t kBlockBytes = size_t{256} << 10U;
constexpr size_t kPageBytes = 4096;

uint64_t hash_of_hashes(std::span<const uint64_t> hashes) { return xxh3(hashes.data(), hashes.size_bytes()); }

}  // namespace

bool needs_checksums(const Metadata& metadata) {
  const auto version = metadata.find(kVersionKey);
  return version != metadata.end() && version->second == kChecksummedVersion;
}

void Checksum::add(const void* bytes, size_t count) {
  std::string_view rest(static_cast<const char*>(bytes), count);
  if (!unfinished_block_.empty()) {
    const std::string_view head = rest.substr(0, kBlockBytes - unfinished_block_.size());
    unfinished_block_ += head;
    rest.remove_prefix(head.size());
    if (unfinished_block_.size() < kBlockBytes) return;
    hashes_.push_back(xxh3(unfinished_block_.data(), kBlockBytes));
  }
  const size_t first = hashes_.size();
  const size_t blocks = rest.size() / kBlockBytes;
  hashes_.resize(first + blocks);
  constexpr int64_t kBlocksPerTask = 8;
  cpu::parallel_for(static_cast<int64_t>(blocks), kBlocksPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) hashes_[first + i] = xxh3(&rest[i * kBlockBytes], kBlockBytes);
  });
  unfinished_block_ = rest.substr(blocks * kBlockBytes);
}

uint64_t Checksum::finish() {
  if (!unfinished_block_.empty()) hashes_.push_back(xxh3(unfinished_block_.data(), unfinished_block_.size()));
  unfinished_block_.clear();
  return hash_of_hashes(hashes_);
}

std::vector<uint64_t> checksums_of(std::span<const FileRange> ranges) {
  std::vector<FileRange> blocks;
  std::vector<size_t> starts{0};
  uint64_t total_bytes = 0;
  for (const auto& [file, offset, bytes] : ranges) {
    for (uint64_t done = 0; done < bytes; done += kBlockBytes) {
      blocks.push_back({file, offset + done, std::min<uint64_t>(bytes - done, kBlockBytes)});
    }
    starts.push_back(blocks.size());
    total_bytes += bytes;
  }
  std::vector<uint64_t> hashes(blocks.size());
  const auto hash_blocks = [&](cpu::Tasks& tasks) {
    std::string buffer;
    while (const auto task = tasks.next()) {
      const auto& [file, offset, bytes] = blocks[*task];
      if (buffer.size() < bytes + kPageBytes) buffer.resize(bytes + kPageBytes);
      // At the file's offset within a page: AMD's processors copy five times as slowly to just past it.
      char* block = &buffer[(offset - reinterpret_cast<uintptr_t>(buffer.data())) % kPageBytes];
      file->read(offset, block, bytes);
      hashes[*task] = xxh3(block, bytes);
    }
  };
  cpu::share_tasks(std::ssize(blocks), Input::threads_for(total_bytes), hash_blocks);
  std::vector<uint64_t> result(ranges.size());
  for (size_t i = 0; i < ranges.size(); ++i) {
    result[i] = hash_of_hashes(std::span(hashes).subspan(starts[i], starts[i + 1] - starts[i]));
  }
  return result;
}

uint64_t header_checksum(const std::map<std::string, StoredTensor>& tensors, const Metadata& metadata) {
  Checksum checksum;
  const auto add = [&](std::initializer_list<std::string_view> texts) {
    for (const std::string_view text : texts) {
      const uint64_t length = text.size();
      checksum.add(&length, sizeof(length));
      checksum.add(text.data(), length);
    }
  };
  for (const auto& [name, stored] : tensors) {
    const std::string_view shape(reinterpret_cast<const char*>(stored.shape.data()),
                                 stored.shape.size() * sizeof(int64_t));
    add({name, stored.stored_dtype, shape});
  }
  for (const auto& [key, value] : metadata) add({key, value});
  return checksum.finish();
}

void adopt_checksums(const Input& file, SafetensorsHeader& header) {
  // Either of the two is enough, so that damage to the other cannot turn the checks off.
  const auto own = header.entries.extract(kChecksumsName);
  if (own.empty() && !needs_checksums(header.metadata)) return;
  std::vector<uint64_t> checksums(header.entries.size() + 1);
  const size_t bytes = std::span(checksums).size_bytes();
  if (own.empty() || own.mapped().stored.bytes != bytes) fail_checksum(file.check(), "its header");
  file.read(own.mapped().offset, checksums.data(), bytes);
  std::map<std::string, StoredTensor> tensors;
  for (auto& [name, entry] : header.entries) {
    entry.checksum = checksums[tensors.size()];
    tensors.emplace_hint(tensors.end(), name, entry.stored);
  }
  if (checksums.back() != header_checksum(tensors, header.metadata)) {
    fail_checksum(file.check(), "its header");
  }
}

void fail_checksum(const FileChecks& check, const std::string& what) {
  check.fail("it is damaged: ", what,
             " does not match its checksum. If another program changed it on purpose, have ",
             "that drop the tensor ", kChecksumsName, " and set the metadata ", kVersionKey, " to 1");
}

}  // namespace backreel::detail
