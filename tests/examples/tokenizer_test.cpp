#include "examples/published_model/tokenizer.h"

#include <map>

#include "examples/published_model/json_file.h"
#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using published::Tokenizer;
using Ids = std::vector<int32_t>;

// make_tokenizers.py writes these.
std::string path_of(const std::string& name) {
  return BACKREEL_PUBLISHED_SAMPLES "/tokenizers/" + name + ".json";
}

// With the first `from` in its file replaced.
Tokenizer edited(const std::string& kind, std::string_view from, std::string_view to) {
  std::string text = read_bytes(path_of(kind));
  REQUIRE(text.find(from) != std::string::npos);
  return Tokenizer(TemporaryFile(text.replace(text.find(from), from.size(), to)).path());
}

std::string message_of(const std::function<void()>& call) try {
  call();
  return "no error";
} catch (const std::runtime_error& error) {
  return error.what();
}

// One token for each byte.
Ids spelling_of(const Tokenizer& tokenizer, std::string_view bytes) {
  Ids ids;
  for (const char byte : bytes) {
    int32_t id = 0;
    while (id < tokenizer.size() && tokenizer.bytes_of(id) != std::string(1, byte)) ++id;
    ids.push_back(id);
  }
  return ids;
}

CPU_TEST("tokenizer: ids and text are those of `tokenizers`") {
  const published::JsonFile answers(path_of("answers"));
  std::map<std::string, Tokenizer> tokenizers;
  for (const published::Setting& answer : answers["cases"].items()) {
    const std::string kind = answer["kind"].string();
    const Tokenizer& tokenizer = tokenizers.try_emplace(kind, path_of(kind)).first->second;
    Ids ids;
    for (const published::Setting& id : answer["ids"].items()) ids.push_back(id.integer(0, 999));
    INFO(kind, ": ", printable(answer["decoded"].string()));
    if (answer["text"].is_set()) CHECK(tokenizer.encode(answer["text"].string()) == ids);
    CHECK(tokenizer.decode(ids) == answer["decoded"].string());
  }
  CHECK(tokenizers.size() == 4);
  CHECK(tokenizers.at("granite").size() == tokenizers.at("smollm2").size() + 2);
  CHECK(tokenizers.at("granite").decode(Ids{-1}).empty());
}

CPU_TEST("tokenizer: a stream holds back an unfinished character") {
  const Tokenizer tokenizer(path_of("granite"));
  const auto streamed = [&](std::string_view bytes) {
    published::StreamDecoder decoder(tokenizer);
    std::string pieces;
    for (const int32_t id : spelling_of(tokenizer, bytes)) pieces += decoder.next(id) + "|";
    pieces += decoder.finish();
    CHECK(decoder.finish().empty());
    return pieces;
  };
  CHECK(streamed("aé🙂") == "a||é||||🙂|");
  CHECK(streamed("\xe2\x82!") == "||\ufffd!|");
  CHECK(streamed("\xf0\x9f\x99") == "|||\ufffd");
  CHECK(streamed("\xed\xa0\x80") == "|\ufffd\ufffd|\ufffd|");
}

CPU_TEST("tokenizer: text that is not UTF-8 is refused with its offset") {
  const Tokenizer tokenizer(path_of("smollm2"));
  CHECK_THROWS_WITH(tokenizer.encode("<s>caf\xe9 au lait"),
                    R"(the text is not UTF-8: it has \xe9 at byte offset 6)");
  // Alone, overlong, a surrogate, past the last code point, and cut short.
  for (const char* const bad : {"\x80", "\xc1\xbf", "\xe0\x9f\xbf", "\xf0\x8f\xbf\xbf", "\xed\xa0\x80",
                                "\xf4\x90\x80\x80", "\xf5\x80\x80\x80", "\xe2\x82"}) {
    expect_contains(message_of([&] { tokenizer.encode(std::string("é") + bad); }), "at byte offset 2");
  }
  const std::string_view edges = "\u0080\u07ff\u0800\ud7ff\ue000\U00010000\U0010ffff";
  CHECK(tokenizer.decode(tokenizer.encode(edges)) == edges);
}

CPU_TEST("tokenizer: a setting that is not implemented is named") {
  const std::vector<std::array<const char*, 3>> edits = {
      {R"("version")", R"("novelty":1,"version")", "novelty is not implemented"},
      {R"("use_regex":false)", R"("novelty":false)", "pre_tokenizer.pretokenizers[1].novelty is not"},
      {R"("truncation":null)", R"("truncation":{})", "truncation is an object"},
      {R"("padding":null)", R"("padding":{})", "padding is an object"},
      {R"("normalizer":null)", R"("normalizer":{"type":"NFC"})", R"(normalizer.type is "NFC")"},
      {R"("Split")", R"("Metaspace")", R"(pretokenizers[0].type is "Metaspace")"},
      {R"("use_regex":false})", R"("use_regex":false},{"type":"Digits"})", "a step after ByteLevel"},
      {R"(,{"type":"ByteLevel","add_prefix_space":false,"trim_offsets":true,"use_regex":false})", "",
       "pre_tokenizer has no ByteLevel"},
      {R"("Isolated")", R"("Removed")", R"(behavior is "Removed")"},
      {R"("Regex")", R"("String")", "pattern.String is"},
      {R"("TemplateProcessing")", R"("BertProcessing")", R"(processors[1].type is "BertProcessing")"},
      {R"("decoder":{"type":"ByteLevel")", R"("decoder":{"type":"Fuse")", R"(decoder.type is "Fuse")"},
      {R"("BPE")", R"("Unigram")", R"(model.type is "Unigram")"},
      {R"("dropout":null)", R"("dropout":0.1)", "model.dropout is 0.1"},
      {R"("unk_token":null)", R"("unk_token":"<s>")", "model.unk_token is"},
      {R"(prefix":null)", R"(prefix":"##")", "model.continuing_subword_prefix is"},
      {R"(suffix":null)", R"(suffix":"</w>")", "model.end_of_word_suffix is"},
      {R"("byte_fallback":false)", R"("byte_fallback":true)", "model.byte_fallback is true"},
      {R"("single_word":false)", R"("single_word":true)", "added_tokens[0].single_word is true"},
      // These files contradict themselves.
      {R"("!":2)", R"("!":3)", "another token has that id"},
      {R"("!":2)", R"("!":2000000000)", "model.vocab.! is 2000000000"},
      {R"(["a","a"])", R"(["a","Q"])", R"(model.merges[0] needs "aQ")"},
      {R"(["a","a"])", R"(["a"])", "model.merges[0] must have two tokens"},
      {R"(["a","a"])", R"("a a a")", "must have two tokens"},
      {R"("id":1,)", R"("id":7,)", "added_tokens[1].id is 7"},
      {R"("content":"<s>")", R"("content":"")", "a token cannot be empty"},
      {R"("ids":[0])", R"("ids":[999])", "ids[0] is 999"},
      {R"(,{"Sequence":{"id":"A","type_id":0}})", "", "single must have the text once"},
  };
  for (const auto& edit : edits) {
    expect_contains(message_of([&] { edited("llama3", edit[0], edit[1]); }), edit[2]);
  }
}

CPU_TEST("tokenizer: an expression that PCRE2 might read differently is refused") {
  for (const char* const expression : {R"(\\w)", R"(\\h)", R"(\\p{Han})", R"(\\p{L)", R"([\\S])", "[a[b]]",
                                       "[a&&b]", "a{1,2}+", "a{,2}", "(?m:.)", "(*ACCEPT)", "a*", R"(\\)"}) {
    INFO(expression);
    const std::string message = message_of([&] { edited("other_settings", "[^,]+", expression); });
    expect_contains(message, "pattern.Regex is");
    expect_contains(message, "is not implemented");
  }
  expect_contains(message_of([] { edited("other_settings", "[^,]+", "(a"); }), "PCRE2 cannot compile it");
}

CPU_TEST("tokenizer: a very long word or run of spaces [slow]") {
  const Tokenizer granite(path_of("granite"));
  for (const Tokenizer& tokenizer : {granite, edited("llama3", "[0],", "[],")}) {
    for (const char byte : {'a', ' ', '\n', '7'}) {
      const std::string text = std::string(1 << 18, byte) + "x";
      CHECK((tokenizer.decode(tokenizer.encode(text)) == text));
    }
  }
  // Pairs merge from the left, and then pairs of pairs.
  const Ids four = granite.encode("aaaa");
  CHECK(std::ssize(granite.encode(std::string(1 << 18, 'a'))) == std::ssize(four) << 16);
  // A repeated group takes stack for each repeat.
  const Tokenizer grouped = edited("other_settings", "[^,]+", "(?:a|bc)+");
  const std::string word(100'000, 'a');
  CHECK((grouped.decode(grouped.encode(word)) == " " + word + "</s>"));
}

}  // namespace
}  // namespace backreel::testing
