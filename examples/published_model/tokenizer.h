#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace published {

// Byte-level BPE, with the ids and the text that Hugging Face's `tokenizers` gives. Errors are
// std::runtime_error.
class Tokenizer {
 public:
  // Throws if the file has a setting that is not implemented, and names it.
  explicit Tokenizer(const std::filesystem::path& tokenizer_json);

  // A special token that is spelled out in the text becomes its id, and the file's template may add a BOS.
  // Throws, with the offset, unless the text is UTF-8.
  std::vector<std::int32_t> encode(std::string_view text) const;
  std::vector<std::int32_t> encode_without_template(std::string_view text) const;
  // Special tokens are spelled out, and bytes that are not UTF-8 become U+FFFD.
  std::string decode(std::span<const std::int32_t> ids) const;
  // They may be part of a character. An id without a token, as in a padded embedding, has none.
  std::string_view bytes_of(std::int32_t id) const;
  // One more than the largest id.
  std::int64_t size() const;

 private:
  struct Steps;
  std::shared_ptr<const Steps> steps_;
};

// Decodes ids as they come. Together, its pieces are what `decode` gives.
class StreamDecoder {
 public:
  explicit StreamDecoder(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  // The characters that this id completes.
  std::string next(std::int32_t id);
  // U+FFFD if the last character is unfinished, and otherwise nothing.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  std::string unfinished_;
};

}  // namespace published
