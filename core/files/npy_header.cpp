#include "core/files/npy_header.h"

#include <algorithm>
#include <array>
#include <set>

#include "core/files/header_buffer.h"
#include "core/files/other_formats.h"

namespace backreel::detail {
namespace {

struct NpyType {
  std::string_view code;
  DType dtype;
  Element element = Element::plain;
};

// A save uses the first entry with the tensor's dtype.
constexpr auto kTypes = std::to_array<NpyType>({{"b1", boolean},
                                                {"u1", u8},
                                                {"i1", i8},
                                                {"i2", i16},
                                                {"i4", i32},
                                                {"i8", i64},
                                                {"f2", f16},
                                                {"f4", f32},
                                                {"f8", f64},
                                                {"?", boolean},
                                                {"u2", i32, Element::u16},
                                                {"u4", i64, Element::u32},
                                                {"u8", i64, Element::u64}});

constexpr size_t kVersionEnd = kNpyMagic.size() + 2;

constexpr size_t length_bytes(int version) { return version == 1 ? 2 : 4; }

std::string_view without_byte_order(std::string_view descr) {
  return descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
}

struct NpyDictionary {
  std::string descr;
  bool fortran_order = false;
  std::vector<int64_t> shape;
};

// Reads as much of Python's syntax as a plain array's header needs. It does not recurse.
class DictionaryParser {
 public:
  DictionaryParser(const Input& file, uint64_t offset, uint64_t bytes)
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

// NumPy can append arrays to one file. Other spare bytes mean that it is damaged.
void check_length(const Input& file, uint64_t end) {
  file.check().that(end <= file.size(), "it is truncated: its array ends at byte ", end,
                    ", but the file has ", file.size());
  if (end == file.size()) return;
  file.check().that(file.read_up_to(end, kNpyMagic.size()) != kNpyMagic,
                    "it holds several arrays, one after another. Save them with np.savez, and use load_npz");
  file.check().fail(file.size() - end, " bytes at its end belong to no array");
}

}  // namespace

NpyHeader read_npy_header(const Input& file) {
  const FileChecks& check = file.check();
  const std::string start = file.read_up_to(0, kVersionEnd);
  if (start.empty() || !kNpyMagic.starts_with(start.substr(0, kNpyMagic.size()))) {
    refuse_known_format(file);
    check.fail("it is not an npy file, which starts with ", quote(kNpyMagic));
  }
  file.check_header(0, kVersionEnd);
  const int version = static_cast<uint8_t>(start[kVersionEnd - 2]);
  const int minor = static_cast<uint8_t>(start[kVersionEnd - 1]);
  check.that(version >= 1 && version <= 3 && minor == 0, "it is in npy format ", version, ".", minor,
             ", but only 1.0, 2.0 and 3.0 are known");
  uint32_t length = 0;
  file.check_header(kVersionEnd, length_bytes(version));
  file.read(kVersionEnd, &length, length_bytes(version));
  const uint64_t dictionary_start = kVersionEnd + length_bytes(version);
  const NpyDictionary given = DictionaryParser(file, dictionary_start, length).dictionary();

  NpyHeader header{.stored = {.stored_dtype = given.descr, .dtype = {}, .shape = given.shape},
                   .encoding = {},
                   .is_fortran_order = given.fortran_order,
                   .offset = dictionary_start + length};
  const auto* type = std::ranges::find(kTypes, without_byte_order(given.descr), &NpyType::code);
  if (type == kTypes.end()) {
    header.stored.bytes = file.size() - header.offset;
    return header;
  }
  header.stored.dtype = type->dtype;
  header.encoding = {type->dtype, type->element, given.descr.starts_with('>')};
  header.stored.bytes = stored_bytes(check, "its array", given.shape, header.encoding.bits() / 8);
  check_length(file, header.offset + header.stored.bytes);
  return header;
}

NpyHeader read_loadable_npy_header(const Input& file) {
  const FileChecks& check = file.check();
  NpyHeader header = read_npy_header(file);
  if (header.stored.dtype) {
    loadable_shape(check, "its array", header.stored.shape);
    return header;
  }
  const std::string_view code = without_byte_order(header.stored.stored_dtype);
  check.that(!code.starts_with('O'),
             "it is an object array, a pickle that could run code. Save an array of numbers instead");
  const bool may_be_narrow_float = code == "V2" || code == "V1" || code == "f1";
  check.fail("it has the dtype ", quote(header.stored.stored_dtype), ", which backreel lacks",
             may_be_narrow_float ? ". If that stands for bf16 or f8, save it as safetensors" : "");
}

std::string format_npy_header(const FileChecks& check, const Tensor& tensor, const NpyOptions& options) {
  check.that(options.version >= 1 && options.version <= 3, "the version must be 1, 2 or 3, but is ",
             options.version);
  const auto* type = std::ranges::find(kTypes, tensor.dtype(), &NpyType::dtype);
  check.that(type != kTypes.end(), "the format has no ", tensor.dtype(),
             ". Use save_safetensors, or convert with to(f32)");
  char byte_order = options.big_endian ? '>' : '<';
  if (element_size(tensor.dtype()) == 1) byte_order = '|';
  std::string sizes;
  for (const int64_t size : tensor.shape()) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  std::string dictionary = message("{'descr': '", byte_order, type->code,
                                   "', 'fortran_order': ", options.fortran_order ? "True" : "False",
                                   ", 'shape': (", sizes, tensor.dim() == 1 ? "," : "", "), }");

  constexpr size_t kAlignment = 64;
  const size_t unpadded = kVersionEnd + length_bytes(options.version) + dictionary.size() + 1;
  dictionary += std::string(-unpadded % kAlignment, ' ') + '\n';
  const uint32_t length = dictionary.size();
  return message(kNpyMagic, static_cast<char>(options.version), '\0',
                 std::string_view(reinterpret_cast<const char*>(&length), length_bytes(options.version)),
                 dictionary);
}

}  // namespace backreel::detail
