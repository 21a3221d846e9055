#include "core/files/json.h"

#include <nlohmann/json.hpp>

#include <istream>
#include <set>

#include "core/files/header_buffer.h"
#include "core/util/text.h"

namespace backreel::detail {
namespace {

using Json = nlohmann::json;
using Kind = JsonValue::Kind;
using Visitor = std::function<void(JsonPath, const JsonValue&)>;

// nlohmann's parser buffers all that it has read since the last string, for its errors, and takes a NUL for
// the end of input. So this collapses padding, and refuses NULs and long spans without a string.
class JsonText final : public HeaderBuffer {
 public:
  JsonText(const InputFile& file, uint64_t offset, uint64_t bytes)
      : HeaderBuffer(file, offset, bytes), check_(file.check()) {}

 protected:
  void filter(std::string& block) override {
    size_t kept = 0;
    for (const char next : block) {
      if (is_in_string_ || next != ' ' || previous_ != ' ') block[kept++] = take(next);
    }
    block.resize(kept);
  }

 private:
  char take(char next) {
    constexpr size_t kMaxBetweenStrings = 100'000;
    check_.that(next != '\0', "its JSON is not valid: it holds a NUL byte");
    const bool is_escaped = previous_ == '\\';
    if (next == '"' && !is_escaped) is_in_string_ = !is_in_string_;
    since_string_ = is_in_string_ ? 0 : since_string_ + 1;
    check_.that(since_string_ <= kMaxBetweenStrings, "its JSON runs for over ", kMaxBetweenStrings,
                " bytes without a name");
    previous_ = is_escaped ? '\0' : next;
    return next;
  }

  const FileChecks& check_;
  char previous_ = 0;
  bool is_in_string_ = false;
  size_t since_string_ = 0;
};

class Walker final : public Json::json_sax_t {
 public:
  Walker(const FileChecks& check, const Visitor& visit) : check_(check), visit_(visit) {}

  bool null() override { return emit({Kind::null}); }
  bool boolean(bool value) override { return emit({Kind::other, value ? "true" : "false"}); }
  bool number_integer(int64_t value) override { return emit({Kind::other, std::to_string(value)}); }
  bool number_unsigned(uint64_t value) override {
    const Kind kind = std::in_range<int64_t>(value) ? Kind::count : Kind::other;
    return emit({kind, std::to_string(value), static_cast<int64_t>(value)});
  }
  bool number_float(double /*value*/, const std::string& text) override { return emit({Kind::other, text}); }
  bool string(std::string& text) override { return emit({Kind::string, std::move(text)}); }
  bool binary(binary_t& /*bytes*/) override { return emit({Kind::other}); }

  bool start_object(size_t /*size*/) override { return enter(Kind::object); }
  bool start_array(size_t /*size*/) override { return enter(Kind::array); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(std::string& name) override {
    if (!keys_.back().insert(name).second) check_.fail("the name ", quote(name), " is repeated");
    path_.back() = std::move(name);
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    // Its message starts with a code, and ends with all the text that it last read.
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);
    constexpr size_t kMaxBytes = 200;
    check_.fail("its JSON is not valid: ",
                printable(cause.substr(0, std::min(cause.find("; last read"), kMaxBytes))));
  }

 private:
  bool emit(const JsonValue& value) {
    visit_(path_, value);
    return true;
  }

  bool enter(Kind kind) {
    constexpr size_t kMaxDepth = 16;
    check_.that(path_.size() < kMaxDepth, "its JSON is nested more than ", kMaxDepth, " levels deep");
    emit({kind});
    path_.emplace_back();
    keys_.emplace_back();
    return true;
  }

  bool leave() {
    path_.pop_back();
    keys_.pop_back();
    return true;
  }

  const FileChecks& check_;
  const Visitor& visit_;
  std::vector<std::string> path_;
  std::vector<std::set<std::string>> keys_;
};

}  // namespace

void walk_json(const InputFile& file, uint64_t offset, uint64_t bytes, const Visitor& visit) {
  JsonText text(file, offset, bytes);
  std::istream stream(&text);
  Walker walker(file.check(), visit);
  Json::sax_parse(stream, &walker);
}

std::string checked_json_string(const FileChecks& check, std::string_view text) {
  if (!is_utf8(text)) check.fail("names and metadata must be UTF-8, but ", quote(text), " is not");
  return json_string(text);
}

}  // namespace backreel::detail
