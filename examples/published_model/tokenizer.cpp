#include "tokenizer.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "added_tokens.h"
#include "bpe.h"
#include "json_file.h"
#include "pre_tokenizer.h"
#include "utf8.h"

namespace published {
namespace {

constexpr std::string_view kReplacement = "\ufffd";

// After the pre-tokenizer, these move only the offsets of tokens, which are not kept.
void ignore_byte_level_options(const Setting& byte_level) {
  for (const char* const key : {"add_prefix_space", "trim_offsets", "use_regex"}) byte_level[key].ignore();
}

void require_no_normalizer(const Setting& normalizer) {
  if (!normalizer.is_set()) return;
  if (normalizer["type"].string() != "Sequence") normalizer["type"].refuse("no normalizer is implemented");
  for (const Setting& step : normalizer["normalizers"].items()) require_no_normalizer(step);
}

// The ids that the post-processor puts around a text's.
struct Template {
  Template(const Setting& post_processor, std::int64_t size) {
    if (post_processor.is_set()) add_step(post_processor, size);
  }

  void add_step(const Setting& step, std::int64_t size) {
    const Setting type = step["type"];
    if (type.string() == "Sequence") {
      for (const Setting& part : step["processors"].items()) add_step(part, size);
    } else if (type.string() == "ByteLevel") {
      ignore_byte_level_options(step);
    } else if (type.string() == "TemplateProcessing" && !has_text) {
      read(step["single"], step["special_tokens"], size);
      step["pair"].ignore();
    } else {
      type.refuse("only Sequence, ByteLevel and one TemplateProcessing are implemented");
    }
  }

  void read(const Setting& pieces, const Setting& special_tokens, std::int64_t size) {
    for (const Setting& piece : pieces.items()) {
      const Setting text = piece["Sequence"];
      const Setting special = piece["SpecialToken"];
      (text.is_set() ? text : special)["type_id"].ignore();
      if (text.is_set()) {
        text["id"].require(R"("A")");
        if (std::exchange(has_text, true)) pieces.fail("must have the text once");
        continue;
      }
      const Setting ids = special_tokens[special["id"].string()]["ids"];
      if (!ids.is_set()) ids.refuse("it must be a list");
      for (const Setting& id : ids.items()) {
        (has_text ? after : before).push_back(static_cast<std::int32_t>(id.integer(0, size - 1)));
      }
    }
    if (!has_text) pieces.fail("must have the text once");
    special_tokens.ignore();
  }

  std::vector<std::int32_t> before, after;
  bool has_text = false;
};

// Those that are looked for in the text as given, and those that are looked for after the normalizer.
struct AddedTokenLists {
  std::vector<AddedToken> raw, normalized;
};

AddedTokenLists read_added_tokens(const Setting& list, const Bpe& bpe) {
  AddedTokenLists lists;
  std::unordered_set<std::string> contents;
  std::int64_t next_id = std::ssize(bpe.vocabulary());
  for (const Setting& token : list.items()) {
    const std::string content = token["content"].string();
    if (content.empty()) token["content"].refuse("a token cannot be empty");
    if (!contents.insert(content).second) token["content"].refuse("an earlier token is the same");
    // `tokenizers` numbers them itself, so a file that disagrees has two meanings.
    const auto known = bpe.vocabulary().find(content);
    const std::int64_t id = known == bpe.vocabulary().end() ? next_id++ : known->second;
    if (token["id"].integer(0, kMaxTokenId) != id) {
      token["id"].refuse("the vocabulary and the tokens before it make it " + std::to_string(id));
    }
    token["single_word"].require("false");
    // It only lets a decoder leave the token out.
    token["special"].ignore();
    (token["normalized"].boolean() ? lists.normalized : lists.raw)
        .push_back({.content = content,
                    .id = static_cast<std::int32_t>(id),
                    .strips_left = token["lstrip"].boolean(),
                    .strips_right = token["rstrip"].boolean()});
  }
  return lists;
}

std::vector<std::string> bytes_by_id(const Bpe& bpe, const AddedTokenLists& added) {
  std::vector<std::string> bytes;
  const auto add = [&](std::string_view token, std::size_t id) {
    bytes.resize(std::max(bytes.size(), id + 1));
    bytes[id] = bytes_spelled_by(token);
  };
  for (const auto& [token, id] : bpe.vocabulary()) add(token, id);
  for (const AddedToken& token : added.raw) add(token.content, token.id);
  for (const AddedToken& token : added.normalized) add(token.content, token.id);
  return bytes;
}

}  // namespace

struct Tokenizer::Steps {
  AddedTokens raw_tokens, normalized_tokens;
  PreTokenizer pre_tokenizer;
  Bpe bpe;
  Template around;
  std::vector<std::string> bytes;
};

Tokenizer::Tokenizer(const std::filesystem::path& tokenizer_json) {
  const JsonFile file(tokenizer_json);
  file["version"].require(R"("1.0")");
  file["truncation"].require("null");
  file["padding"].require("null");
  Bpe bpe(file["model"]);
  require_no_normalizer(file["normalizer"]);
  PreTokenizer pre_tokenizer(file["pre_tokenizer"]);
  const Setting decoder = file["decoder"];
  if (decoder["type"].string_or("") != "ByteLevel") decoder["type"].refuse("only ByteLevel is implemented");
  ignore_byte_level_options(decoder);
  const AddedTokenLists added = read_added_tokens(file["added_tokens"], bpe);
  std::vector<std::string> bytes = bytes_by_id(bpe, added);
  Template around(file["post_processor"], std::ssize(bytes));
  file.check_all_read();
  steps_ = std::make_shared<Steps>(Steps{AddedTokens(added.raw), AddedTokens(added.normalized),
                                         std::move(pre_tokenizer), std::move(bpe), std::move(around),
                                         std::move(bytes)});
}

std::vector<std::int32_t> Tokenizer::encode(std::string_view text) const {
  std::vector<std::int32_t> ids = encode_without_template(text);
  ids.insert(ids.begin(), steps_->around.before.begin(), steps_->around.before.end());
  ids.insert(ids.end(), steps_->around.after.begin(), steps_->around.after.end());
  return ids;
}

std::vector<std::int32_t> Tokenizer::encode_without_template(std::string_view text) const {
  check_utf8(text);
  std::vector<std::int32_t> ids;
  const PieceVisitor encode_word = [&](std::string_view word) { steps_->bpe.encode(word, ids); };
  steps_->raw_tokens.split(text, ids, [&](std::string_view part) {
    steps_->normalized_tokens.split(
        part, ids, [&](std::string_view plain) { steps_->pre_tokenizer.split(plain, encode_word); });
  });
  return ids;
}

std::string Tokenizer::decode(std::span<const std::int32_t> ids) const {
  StreamDecoder decoder(*this);
  std::string text;
  for (const std::int32_t id : ids) text += decoder.next(id);
  return text + decoder.finish();
}

std::string_view Tokenizer::bytes_of(std::int32_t id) const {
  return id >= 0 && id < size() ? steps_->bytes[id] : std::string_view();
}

std::int64_t Tokenizer::size() const { return std::ssize(steps_->bytes); }

std::string StreamDecoder::next(std::int32_t id) {
  unfinished_ += tokenizer_.bytes_of(id);
  std::string text;
  std::string_view rest = unfinished_;
  while (!rest.empty()) {
    const auto [kind, size] = first_sequence(rest);
    if (kind == Utf8Sequence::Kind::unfinished) break;
    text += kind == Utf8Sequence::Kind::character ? rest.substr(0, size) : kReplacement;
    rest.remove_prefix(size);
  }
  unfinished_.erase(0, unfinished_.size() - rest.size());
  return text;
}

std::string StreamDecoder::finish() {
  return std::string(std::exchange(unfinished_, {}).empty() ? "" : kReplacement);
}

}  // namespace published
