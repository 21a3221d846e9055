#include "splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <new>
#include <stdexcept>

#include "oniguruma.h"

namespace published {
namespace {

std::string pcre2_message(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

PCRE2_SPTR code_units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

}  // namespace

Splitter::Splitter(std::string_view expression, Gaps gaps, const Setting& origin) : gaps_(gaps) {
  const std::string pattern = oniguruma_to_pcre2(expression, origin);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(code_units(pattern), pattern.size(), PCRE2_UTF, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) origin.refuse("PCRE2 cannot compile it: " + pcre2_message(error));
  std::uint32_t can_be_empty = 0;
  pcre2_pattern_info(code_.get(), PCRE2_INFO_MATCHEMPTY, &can_be_empty);
  if (can_be_empty != 0) origin.refuse("an expression that can match an empty string is not implemented");
  // Where this fails, the interpreter gives the same matches.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

void Splitter::split(std::string_view text, const PieceVisitor& visit) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> limits(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (!match || !limits) throw std::bad_alloc();
  // A long run takes a few steps for each byte. Only an expression that backtracks wildly takes more.
  pcre2_set_match_limit(limits.get(), std::min<std::size_t>(10'000'000 + (16 * text.size()), UINT32_MAX));
  const PCRE2_SIZE* const bounds = pcre2_get_ovector_pointer(match.get());

  std::size_t at = 0;
  const auto search = [&](std::uint32_t options) {
    // Its check of UTF-8 would read all the rest of the text at each match.
    return pcre2_match(code_.get(), code_units(text), text.size(), at, options | PCRE2_NO_UTF_CHECK,
                       match.get(), limits.get());
  };
  for (; at < text.size(); at = bounds[1]) {
    int result = search(0);
    // The interpreter backtracks on the heap.
    if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = search(PCRE2_NO_JIT);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) {
      throw std::runtime_error("the tokenizer's regular expression failed: " + pcre2_message(result));
    }
    if (gaps_ == Gaps::keep && at < bounds[0]) visit(text.substr(at, bounds[0] - at));
    visit(text.substr(bounds[0], bounds[1] - bounds[0]));
  }
  if (gaps_ == Gaps::keep && at < text.size()) visit(text.substr(at));
}

}  // namespace published
