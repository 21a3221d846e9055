#include "added_tokens.h"

#include <algorithm>
#include <array>
#include <utility>

namespace published {
namespace {

// Unicode's White_Space.
constexpr auto kSpaces = std::to_array<std::string_view>(
    {" ",      "\t",     "\n",     "\v",     "\f",     "\r",     "\u0085", "\u00a0", "\u1680",
     "\u2000", "\u2001", "\u2002", "\u2003", "\u2004", "\u2005", "\u2006", "\u2007", "\u2008",
     "\u2009", "\u200a", "\u2028", "\u2029", "\u202f", "\u205f", "\u3000"});

std::string_view without_leading_space(std::string_view text) {
  const auto leads = [&](std::string_view space) { return text.starts_with(space); };
  for (;;) {
    const auto* const space = std::ranges::find_if(kSpaces, leads);
    if (space == kSpaces.end()) return text;
    text.remove_prefix(space->size());
  }
}

std::string_view without_trailing_space(std::string_view text) {
  const auto trails = [&](std::string_view space) { return text.ends_with(space); };
  for (;;) {
    const auto* const space = std::ranges::find_if(kSpaces, trails);
    if (space == kSpaces.end()) return text;
    text.remove_suffix(space->size());
  }
}

}  // namespace

AddedTokens::AddedTokens(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::ranges::sort(tokens_, {}, &AddedToken::content);
}

// Sorted strings are a trie: those with a given start are a run, in which the start itself comes first.
const AddedToken* AddedTokens::longest_that_starts(std::string_view text) const {
  const AddedToken* longest = nullptr;
  auto run = std::ranges::subrange(tokens_);
  for (std::size_t i = 0; i < text.size() && !run.empty(); ++i) {
    const auto byte_of = [&](const AddedToken& token) {
      return static_cast<unsigned char>(token.content[i]);
    };
    run = std::ranges::equal_range(run, static_cast<unsigned char>(text[i]), {}, byte_of);
    if (!run.empty() && run.front().content.size() == i + 1) {
      longest = &run.front();
      run.advance(1);
    }
  }
  return longest;
}

void AddedTokens::split(std::string_view text, std::vector<std::int32_t>& ids,
                        const std::function<void(std::string_view)>& encode) const {
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size();) {
    const AddedToken* const token = longest_that_starts(text.substr(at));
    if (token == nullptr) {
      ++at;
      continue;
    }
    // It may start in the space that the last one took.
    std::string_view before = text.substr(done, std::max(at, done) - done);
    if (token->strips_left) before = without_trailing_space(before);
    if (!before.empty()) encode(before);
    ids.push_back(token->id);
    at += token->content.size();
    done = token->strips_right ? text.size() - without_leading_space(text.substr(std::max(at, done))).size()
                               : at;
  }
  if (done < text.size()) encode(text.substr(done));
}

}  // namespace published
