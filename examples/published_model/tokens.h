#pragma once

#include <optional>

#include "model.h"
#include "tokenizer.h"

// From a user's text to a model's tokens. Errors name the text.
namespace published {

// Without a byte-order mark, and with LF for CRLF, so that the editor makes no difference. It must be UTF-8.
std::string read_utf8(const std::string& path);

// Throws unless the prompt has from one token up to the model's length.
std::vector<std::int32_t> encode_prompt(const Tokenizer& tokenizer, const Config& config,
                                        std::string_view prompt);

// A text's tokens, i32 on the CPU.
struct Corpus {
  br::Tensor training, held_out;
  std::int64_t length;  // Of a window's inputs.

  // [batch, length + 1], each from a random place in the training part.
  br::Tensor draw_windows(std::int64_t batch) const;
};

// Holds out the last tenth, up to 4096 tokens. The default length is 256, or the most that fits.
Corpus read_corpus(const Tokenizer& tokenizer, const Config& config, const std::string& path,
                   std::optional<std::int64_t> length);

}  // namespace published
