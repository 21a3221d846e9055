#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace published {

// One that is found in the text as it is written, before the text is cut into words. Special tokens are such.
struct AddedToken {
  std::string content;
  std::int32_t id;
  // Whether it takes the white space on that side with it.
  bool strips_left, strips_right;
};

class AddedTokens {
 public:
  // Their contents differ, and none is empty.
  explicit AddedTokens(std::vector<AddedToken> tokens);

  // Appends the id of each token in the text: the leftmost first, and the longest there. `encode` gets what
  // lies between them, in its turn, unless that is empty.
  void split(std::string_view text, std::vector<std::int32_t>& ids,
             const std::function<void(std::string_view)>& encode) const;

 private:
  // Null if none does.
  const AddedToken* longest_that_starts(std::string_view text) const;

  // Sorted by content.
  std::vector<AddedToken> tokens_;
};

}  // namespace published
