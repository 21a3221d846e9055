#include "tokens.h"

#include <algorithm>
#include <stdexcept>

#include "examples/train_language_model/text.h"
#include "utf8.h"

namespace published {
namespace {

void require_utf8(std::string_view text, const std::string& name) try {
  check_utf8(text);
} catch (const std::runtime_error& error) {
  throw std::runtime_error(name + ": " + error.what());
}

std::vector<std::int32_t> encode(const Tokenizer& tokenizer, const Config& config, std::string_view text) {
  std::vector<std::int32_t> tokens = tokenizer.encode(text);
  for (const std::int32_t token : tokens) {
    if (token < config.vocabulary) continue;
    throw std::runtime_error("tokenizer.json gives the token " + std::to_string(token) +
                             ", but the vocab_size in config.json is " + std::to_string(config.vocabulary));
  }
  return tokens;
}

[[noreturn]] void refuse_length(const std::string& what, const Config& config) {
  throw std::runtime_error(what + " tokens, but the model takes at most " +
                           std::to_string(config.max_length) + " (max_position_embeddings)");
}

}  // namespace

std::string read_utf8(const std::string& path) {
  std::string text = lm::read_text(path);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff") || text.find('\0') != std::string::npos) {
    throw std::runtime_error("'" + path + "' is UTF-16, or no text at all. Save it as UTF-8");
  }
  require_utf8(text, "'" + path + "'");
  std::size_t size = 0;
  for (std::size_t i = text.starts_with("\xef\xbb\xbf") ? 3 : 0; i < text.size(); ++i) {
    if (text.compare(i, 2, "\r\n") != 0) text[size++] = text[i];
  }
  text.resize(size);
  return text;
}

std::vector<std::int32_t> encode_prompt(const Tokenizer& tokenizer, const Config& config,
                                        std::string_view prompt) {
  require_utf8(prompt, "the prompt");
  // Spares encoding one that is far too long.
  std::size_t longest = 1;
  for (std::int32_t id = 0; id < tokenizer.size(); ++id) {
    longest = std::max(longest, tokenizer.bytes_of(id).size());
  }
  const auto fewest = static_cast<std::int64_t>(prompt.size() / longest);
  if (fewest > config.max_length) refuse_length("the prompt has at least " + std::to_string(fewest), config);

  std::vector<std::int32_t> tokens = encode(tokenizer, config, prompt);
  if (prompt.empty() || tokens.empty()) {
    throw std::runtime_error("the prompt is empty, so there is nothing to continue");
  }
  if (std::ssize(tokens) > config.max_length) {
    refuse_length("the prompt has " + std::to_string(tokens.size()), config);
  }
  return tokens;
}

br::Tensor Corpus::draw_windows(std::int64_t batch) const {
  const br::Tensor places = br::randint(0, training.numel() - length, {batch, 1}) + br::arange(length + 1);
  return br::index_select(training, 0, places.reshape({-1})).reshape(places.shape());
}

Corpus read_corpus(const Tokenizer& tokenizer, const Config& config, const std::string& path,
                   std::optional<std::int64_t> length) {
  if (length && *length > config.max_length) refuse_length("--length is " + std::to_string(*length), config);
  const br::Tensor tokens = br::tensor(encode(tokenizer, config, read_utf8(path)));
  const std::int64_t held_out = std::min<std::int64_t>(tokens.numel() / 10, 4096);
  const std::int64_t training = tokens.numel() - held_out;
  const std::string too_short = "'" + path + "' is too short: it has ";
  if (held_out < 2) {
    throw std::runtime_error(too_short + std::to_string(tokens.numel()) + " tokens, and needs 20");
  }
  if (length && *length >= training) {
    throw std::runtime_error(too_short + std::to_string(training) +
                             " tokens to train on, so --length must be less");
  }
  return {.training = tokens.slice(0, 0, training),
          .held_out = tokens.slice(0, training),
          .length = length.value_or(std::min({std::int64_t{256}, training - 1, config.max_length}))};
}

}  // namespace published
