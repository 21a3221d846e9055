#include "core/files/npy_dictionary.h"

#include <set>

#include "core/files/elements.h"
#include "core/files/header_buffer.h"

namespace backreel::detail {
namespace {

class Parser {
 public:
  Parser(const Input& file, uint64_t offset, uint64_t bytes)
      : check_(file.check()), text_(file, offset, bytes) {}

  NpyDictionary dictionary() {
    NpyDictionary result;
    std::set<std::string> keys;
    expect('{');
    while (!take('}')) {
      const std::string key = word();
      if (!keys.insert(key).second) check_.fail("the name ", quote(key), " is repeated");
      expect(':');
      read_value(key, result);
      if (peek() != '}') expect(',');
    }
    check_.that(keys.size() == 3, "its header needs descr, fortran_order and shape");
    require(peek() == kEnd, "nothing more");
    return result;
  }

 private:
  static constexpr int kEnd = HeaderBuffer::traits_type::eof();

  void read_value(const std::string& key, NpyDictionary& result) {
    if (key == "descr") {
      check_.that(peek() != '[' && peek() != '(',
                  "it is a structured array, with nested fields. Save each field as an array of its own");
      result.descr = word();
    } else if (key == "fortran_order") {
      result.fortran_order = peek() == 'T';
      for (const char letter : std::string_view(result.fortran_order ? "True" : "False")) {
        require(text_.sbumpc() == letter, "True or False");
      }
    } else if (key == "shape") {
      result.shape = sizes();
    } else {
      check_.fail("its header has the unknown name ", quote(key));
    }
  }

  std::string word() {
    constexpr size_t kMaxBytes = 100;
    const int mark = peek();
    require(mark == '\'' || mark == '"', "a string");
    std::string result;
    for (int next = text_.snextc(); next != mark; next = text_.snextc()) {
      require(next != kEnd && result.size() < kMaxBytes, "a string's end");
      result += static_cast<char>(next);
    }
    text_.sbumpc();
    return result;
  }

  std::vector<int64_t> sizes() {
    std::vector<int64_t> result;
    expect('(');
    while (!take(')')) {
      check_.that(peek() != '(', "its shape is nested");
      check_.that(result.size() < kMaxStoredAxes, "its shape has over ", kMaxStoredAxes, " entries");
      result.push_back(size());
      take('L');  // From Python 2.
      if (peek() != ')') expect(',');
    }
    return result;
  }

  int64_t size() {
    const auto is_digit = [](int letter) { return letter >= '0' && letter <= '9'; };
    require(is_digit(peek()), "a size of 0 or more");
    int64_t value = 0;
    while (is_digit(text_.sgetc())) {
      const bool overflows = __builtin_mul_overflow(value, 10, &value) ||
                             __builtin_add_overflow(value, text_.sbumpc() - '0', &value);
      check_.that(!overflows, "a size in its shape overflows");
    }
    return value;
  }

  // The next character that is not white space.
  int peek() {
    int next = text_.sgetc();
    while (next == ' ' || next == '\t' || next == '\r' || next == '\n') next = text_.snextc();
    return next;
  }

  bool take(char wanted) { return peek() == wanted && text_.sbumpc() == wanted; }

  void expect(char wanted) {
    if (!take(wanted)) require(false, quote({&wanted, 1}));
  }

  void require(bool holds, std::string_view wanted) const {
    check_.that(holds, "its header is not valid: expected ", wanted, " near byte ", text_.position());
  }

  const FileChecks& check_;
  HeaderBuffer text_;
};

}  // namespace

NpyDictionary read_npy_dictionary(const Input& file, uint64_t offset, uint64_t bytes) {
  return Parser(file, offset, bytes).dictionary();
}

}  // namespace backreel::detail
