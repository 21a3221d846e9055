#include "pre_tokenizer.h"

#include <string>

namespace published {
namespace {

using Gaps = Splitter::Gaps;

// GPT-2's, which ByteLevel has built in.
constexpr std::string_view kWords =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
// Digits asks Rust's char::is_numeric, which also knows those of Unicode 17.
constexpr std::string_view kDigit = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";

Splitter splitter_of(const Setting& split) {
  split["pattern"]["String"].require("null");
  const Setting expression = split["pattern"]["Regex"];
  const std::string behavior = split["behavior"].string();
  const bool is_inverted = split["invert"].boolean();
  if (behavior != "Isolated" && (behavior != "Removed" || !is_inverted)) {
    split["behavior"].refuse("only Isolated, and Removed with invert, are implemented");
  }
  return {expression.string(), behavior == "Isolated" ? Gaps::keep : Gaps::drop, expression};
}

}  // namespace

PreTokenizer::PreTokenizer(const Setting& pre_tokenizer) {
  if (pre_tokenizer.is_set()) add_step(pre_tokenizer);
  if (!has_byte_level_) pre_tokenizer.fail("has no ByteLevel step, but only byte-level BPE is implemented");
}

void PreTokenizer::add_step(const Setting& step) {
  const Setting type = step["type"];
  if (has_byte_level_) type.refuse("a step after ByteLevel is not implemented");
  // Each step is a level of recursion.
  if (splitters_.size() == 64) type.refuse("more than 64 steps are not implemented");
  if (type.string() == "Sequence") {
    for (const Setting& part : step["pretokenizers"].items()) add_step(part);
  } else if (type.string() == "Digits") {
    splitters_.emplace_back(std::string(kDigit) + (step["individual_digits"].boolean() ? "" : "+"),
                            Gaps::keep, step);
  } else if (type.string() == "Split") {
    splitters_.push_back(splitter_of(step));
  } else if (type.string() == "ByteLevel") {
    has_byte_level_ = true;
    adds_prefix_space_ = step["add_prefix_space"].boolean();
    if (step["use_regex"].boolean_or(true)) byte_level_splitter_.emplace(kWords, Gaps::keep, step);
    step["trim_offsets"].ignore();
  } else {
    type.refuse("only Sequence, Digits, Split and ByteLevel are implemented");
  }
}

void PreTokenizer::split_from(std::size_t step, std::string_view text, const PieceVisitor& visit) const {
  if (step < splitters_.size()) {
    return splitters_[step].split(text, [&](std::string_view piece) { split_from(step + 1, piece, visit); });
  }
  std::string spaced;
  if (adds_prefix_space_ && !text.starts_with(' ')) {
    spaced.append(" ").append(text);
    text = spaced;
  }
  if (byte_level_splitter_) return byte_level_splitter_->split(text, visit);
  visit(text);
}

}  // namespace published
