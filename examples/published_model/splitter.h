#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "json_file.h"

// PCRE2's pcre2_code.
struct pcre2_real_code_8;  // NOLINT(readability-identifier-naming)

namespace published {

using PieceVisitor = std::function<void(std::string_view piece)>;

// Cuts text at the ends of a regular expression's matches.
class Splitter {
 public:
  // What lies between the matches.
  enum class Gaps { keep, drop };

  // The expression is Oniguruma's, as in `tokenizers`. If PCRE2 cannot give it the same meaning, the error
  // names `origin`.
  Splitter(std::string_view expression, Gaps gaps, const Setting& origin);

  // Visits the pieces in order. None is empty. The text must be UTF-8, which is not checked.
  void split(std::string_view text, const PieceVisitor& visit) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
  Gaps gaps_;
};

}  // namespace published
