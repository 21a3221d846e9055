#include "bpe.h"

#include <backreel/files.h>

#include <functional>
#include <queue>
#include <utility>

#include "utf8.h"

namespace published {
namespace {

constexpr std::int32_t kNone = -1;

// Latin-1's visible characters spell their own bytes, and the other bytes take U+0100 and those after it.
struct Alphabet {
  Alphabet() {
    unsigned spare = 0x100;
    for (unsigned byte = 0; byte < 256; ++byte) {
      const bool is_visible = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
      const unsigned code = is_visible ? byte : spare++;
      if (code >= 0x80) letters[byte] += static_cast<char>(0xc0U | (code >> 6U));
      letters[byte] += static_cast<char>(code < 0x80 ? code : 0x80U | (code & 0x3fU));
      bytes[letters[byte]] = static_cast<char>(byte);
    }
  }

  std::array<std::string, 256> letters;
  std::unordered_map<std::string_view, char> bytes;
};

const Alphabet& alphabet() {
  static const Alphabet the_alphabet;
  return the_alphabet;
}

std::uint64_t pair_of(std::uint32_t left, std::uint32_t right) {
  return (std::uint64_t{left} << 32U) | right;
}

// A merge is ["a", "b"], or in older files "a b".
std::array<std::string, 2> parts_of(const Setting& merge) {
  if (merge.is_list()) {
    const std::vector<Setting> parts = merge.items();
    if (parts.size() != 2) merge.fail("must have two tokens");
    return {parts[0].string(), parts[1].string()};
  }
  const std::string& both = merge.string();
  const std::size_t space = both.find(' ');
  if (space == std::string::npos || space != both.rfind(' ')) merge.refuse("it must have two tokens");
  return {both.substr(0, space), both.substr(space + 1)};
}

}  // namespace

std::string bytes_spelled_by(std::string_view token) {
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const auto letter = alphabet().bytes.find(rest.substr(0, first_sequence(rest).size));
    if (letter == alphabet().bytes.end()) return std::string(token);
    bytes += letter->second;
    rest.remove_prefix(letter->first.size());
  }
  return bytes;
}

Bpe::Bpe(const Setting& model) : takes_whole_words_(model["ignore_merges"].boolean_or(false)) {
  model["type"].require(R"("BPE")");
  model["byte_fallback"].require("false");
  model["dropout"].require("0");
  model["continuing_subword_prefix"].require(R"("")");
  model["end_of_word_suffix"].require(R"("")");
  model["unk_token"].require("null");
  model["fuse_unk"].ignore();

  std::vector<bool> is_taken(kMaxTokenId + 1);
  for (const Setting& token : model["vocab"].members()) {
    const auto id = static_cast<std::int32_t>(token.integer(0, kMaxTokenId));
    if (is_taken[id]) token.refuse("another token has that id");
    is_taken[id] = true;
    vocabulary_[token.key()] = id;
  }
  if (vocabulary_.empty()) model["vocab"].fail("has no tokens");
  for (std::size_t byte = 0; byte < byte_ids_.size(); ++byte) {
    const auto token = vocabulary_.find(alphabet().letters[byte]);
    byte_ids_[byte] = token == vocabulary_.end() ? kNone : token->second;
  }

  if (!model["merges"].is_set()) model["merges"].refuse("it must be a list");
  std::int32_t rank = 0;
  for (const Setting& merge : model["merges"].items()) add_merge(merge, rank++);
}

void Bpe::add_merge(const Setting& merge, std::int32_t rank) {
  const auto id_of = [&](const std::string& token) {
    const auto found = vocabulary_.find(token);
    if (found == vocabulary_.end()) {
      merge.fail("needs \"" + backreel::printable(token.substr(0, 100)) +
                 "\", which is not in the vocabulary");
    }
    return found->second;
  };
  const auto [left, right] = parts_of(merge);
  const std::uint64_t pair = pair_of(id_of(left), id_of(right));
  merges_[pair] = {.rank = rank, .id = id_of(left + right)};
}

const Bpe::Merge* Bpe::merge_of(std::int32_t left, std::int32_t right) const {
  const auto found = merges_.find(pair_of(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

void Bpe::encode(std::string_view word, std::vector<std::int32_t>& ids) const {
  if (takes_whole_words_) {
    std::string spelled;
    for (const unsigned char byte : word) spelled += alphabet().letters[byte];
    if (const auto token = vocabulary_.find(spelled); token != vocabulary_.end()) {
      return ids.push_back(token->second);
    }
  }

  // A linked list. Each symbol has the merge that it could make with the next.
  struct Symbol {
    std::int32_t id;
    std::int64_t previous, next;
    const Merge* merge = nullptr;
  };
  std::vector<Symbol> symbols;
  symbols.reserve(word.size());
  for (const unsigned char byte : word) {
    // As in `tokenizers`, a byte that the vocabulary lacks is dropped, and its neighbours may then merge.
    const std::int64_t at = std::ssize(symbols);
    if (byte_ids_[byte] != kNone) {
      symbols.push_back({.id = byte_ids_[byte], .previous = at - 1, .next = at + 1});
    }
  }
  const std::int64_t end = std::ssize(symbols);

  // The lowest rank goes first, and the leftmost among equals.
  using Candidate = std::pair<std::int32_t, std::int64_t>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto consider = [&](std::int64_t at) {
    Symbol& left = symbols[at];
    left.merge = left.next == end ? nullptr : merge_of(left.id, symbols[left.next].id);
    if (left.merge != nullptr) candidates.emplace(left.merge->rank, at);
  };
  for (std::int64_t at = 0; at < end; ++at) consider(at);

  while (!candidates.empty()) {
    const auto [rank, at] = candidates.top();
    candidates.pop();
    Symbol& left = symbols[at];
    // One of its two symbols has merged since.
    if (left.merge == nullptr || left.merge->rank != rank) continue;
    Symbol& right = symbols[left.next];
    left.id = left.merge->id;
    left.next = right.next;
    right.merge = nullptr;
    if (left.next != end) symbols[left.next].previous = at;
    if (left.previous >= 0) consider(left.previous);
    consider(at);
  }
  for (std::int64_t at = 0; at != end; at = symbols[at].next) ids.push_back(symbols[at].id);
}

}  // namespace published
