#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "json_file.h"

namespace published {

// Far above any published vocabulary, and low enough for a table.
constexpr std::int32_t kMaxTokenId = (1 << 22) - 1;

// A vocabulary spells each byte as a printable character. This gives a token's bytes, or the token itself if
// it has any other character.
std::string bytes_spelled_by(std::string_view token);

// Byte-pair encoding: a word starts as its bytes, and neighbours merge in the order of the file's merges.
class Bpe {
 public:
  explicit Bpe(const Setting& model);

  // Appends the word's ids, in n log n steps.
  void encode(std::string_view word, std::vector<std::int32_t>& ids) const;
  const std::unordered_map<std::string, std::int32_t>& vocabulary() const { return vocabulary_; }

 private:
  struct Merge {
    std::int32_t rank, id;
  };

  void add_merge(const Setting& merge, std::int32_t rank);
  // Null if they do not merge.
  const Merge* merge_of(std::int32_t left, std::int32_t right) const;

  std::unordered_map<std::string, std::int32_t> vocabulary_;
  std::array<std::int32_t, 256> byte_ids_{};
  // By the pair's two ids.
  std::unordered_map<std::uint64_t, Merge> merges_;
  bool takes_whole_words_;
};

}  // namespace published
