#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "json_file.h"
#include "splitter.h"

namespace published {

// Cuts text into the words that BPE merges within: by any Digits and Split steps, and then by ByteLevel.
class PreTokenizer {
 public:
  explicit PreTokenizer(const Setting& pre_tokenizer);

  // The text is UTF-8, and not empty.
  void split(std::string_view text, const PieceVisitor& visit) const { split_from(0, text, visit); }

 private:
  void add_step(const Setting& step);
  void split_from(std::size_t step, std::string_view text, const PieceVisitor& visit) const;

  std::vector<Splitter> splitters_;
  bool has_byte_level_ = false;
  bool adds_prefix_space_ = false;
  std::optional<Splitter> byte_level_splitter_;
};

}  // namespace published
