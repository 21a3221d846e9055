#include "core/files/safetensors_header.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "core/files/checksums.h"
#include "core/files/elements.h"
#include "core/files/json.h"
#include "core/files/other_formats.h"
#include "core/tensor/copy.h"

namespace backreel::detail {
namespace {

using Kind = JsonValue::Kind;

constexpr std::string_view kMetadataKey = "__metadata__";

struct StoredType {
  std::string_view name;
  Encoding encoding;
  // If not 0, the bits of an element that has no counterpart. Such a tensor loads as its parts.
  size_t opaque_bits = 0;

  size_t bits() const { return opaque_bits != 0 ? opaque_bits : encoding.bits(); }
};

// A save uses the first entry with the tensor's dtype.
constexpr auto kTypes = std::to_array<StoredType>({
    {"BOOL", {boolean}},
    {"U8", {u8}},
    {"I8", {i8}},
    {"I16", {i16}},
    {"I32", {i32}},
    {"I64", {i64}},
    {"F8_E4M3", {f8e4m3fn}},
    {"F8_E5M2", {f8e5m2}},
    {"F16", {f16}},
    {"BF16", {bf16}},
    {"F32", {f32}},
    {"F64", {f64}},
    {"U16", {i32, Element::u16}},
    {"U32", {i64, Element::u32}},
    {"U64", {i64, Element::u64}},
    {"F8_E8M0", {bf16, Element::f8e8m0}},
    {"F8_E4M3FNUZ", {bf16, Element::f8e4m3fnuz}},
    {"F8_E5M2FNUZ", {bf16, Element::f8e5m2fnuz}},
    {"F4", {f8e4m3fn, Element::f4e2m1}},
    {"F6_E2M3", {u8}, 6},
    {"F6_E3M2", {u8}, 6},
    {"C64", {f32}, 64},
});

// A tensor's fields, as far as the header has given them.
struct Fields {
  std::optional<std::string> dtype;
  std::optional<std::vector<int64_t>> shape, offsets;
};

SafetensorsHeader::Entry entry_from(const FileChecks& check, const std::string& name, Fields fields,
                                    uint64_t data_start) {
  const std::string what = "tensor " + quote(name);
  if (!fields.dtype || !fields.shape || !fields.offsets || fields.offsets->size() != 2) {
    check.fail(what, " needs a dtype, a shape and two data_offsets");
  }
  const int64_t begin = fields.offsets->front();
  const int64_t end = fields.offsets->back();
  check.that(begin <= end, what, " has offsets that run backwards, from ", begin, " to ", end);
  const auto bytes = static_cast<uint64_t>(end - begin);
  const uint64_t elements = stored_bytes(check, what, *fields.shape, 1);
  const auto* type = std::ranges::find(kTypes, *fields.dtype, &StoredType::name);
  SafetensorsHeader::Entry entry{{std::move(*fields.dtype), std::nullopt, std::move(*fields.shape), bytes},
                                 data_start + begin,
                                 std::nullopt};
  if (type == kTypes.end()) return entry;
  entry.encoding = type->encoding;
  if (type->opaque_bits == 0) entry.stored.dtype = type->encoding.dtype;
  // By groups of 8, since the count of bits could overflow.
  const uint64_t last_bits = elements % 8 * type->bits();
  const uint64_t needed = (elements / 8 * type->bits()) + (last_bits / 8);
  if (last_bits % 8 != 0) check.fail(what, " is ", describe(entry.stored), ", which ends inside a byte");
  if (bytes != needed) {
    check.fail(what, " is ", describe(entry.stored), ", which takes ", needed,
               " bytes, but its offsets give it ", bytes);
  }
  return entry;
}

std::string_view name_of(DType dtype) {
  return std::ranges::find(kTypes, dtype, [](const StoredType& type) { return type.encoding.dtype; })->name;
}

// Checks each tensor when the next one starts, so that a bad header fails early.
class Collector {
 public:
  Collector(const FileChecks& check, uint64_t data_start) : check_(check), data_start_(data_start) {}

  void add(JsonPath path, const JsonValue& value) {
    if (path.empty()) return check_.that(value.kind == Kind::object, "its header is not a JSON object");
    if (path[0] == kMetadataKey) return add_metadata(path, value);
    if (path.size() == 1) {
      require(value.kind == Kind::object, path[0], "its entry must be an object");
      end_tensor();
      name_ = path[0];
    } else if (path[1] == "dtype") {
      require(value.kind == Kind::string, path[0], "its dtype must be a string");
      fields_.dtype = value.text;
    } else if (path[1] == "shape" || path[1] == "data_offsets") {
      add_to_list(path, value, path[1] == "shape" ? fields_.shape : fields_.offsets);
    }
  }

  SafetensorsHeader finish() {
    end_tensor();
    return std::move(header_);
  }

 private:
  void end_tensor() {
    if (name_) header_.entries[*name_] = entry_from(check_, *name_, std::exchange(fields_, {}), data_start_);
  }

  template <class... Parts>
  void require(bool holds, const std::string& name, const Parts&... parts) const {
    if (!holds) check_.fail("tensor ", quote(name), ": ", parts...);
  }

  void add_metadata(JsonPath path, const JsonValue& value) {
    const bool fits = path.size() == 1 ? value.kind == Kind::object || value.kind == Kind::null
                                       : value.kind == Kind::string;
    check_.that(fits, "its metadata must map names to strings, with nothing nested");
    if (path.size() == 2) header_.metadata[path[1]] = value.text;
  }

  void add_to_list(JsonPath path, const JsonValue& value, std::optional<std::vector<int64_t>>& list) const {
    if (!list) {
      require(value.kind == Kind::array, path[0], "its ", path[1], " must be a list");
      list.emplace();
      return;
    }
    require(value.kind != Kind::array && value.kind != Kind::object, path[0], "its ", path[1], " is nested");
    if (value.kind != Kind::count) {
      require(false, path[0], quote(value.text), " in its ", path[1],
              " is negative, overflows or is not a whole number");
    }
    require(list->size() < kMaxStoredAxes, path[0], "its ", path[1], " has over ", kMaxStoredAxes,
            " entries");
    list->push_back(value.count);
  }

  const FileChecks& check_;
  uint64_t data_start_;
  SafetensorsHeader header_;
  std::optional<std::string> name_;
  Fields fields_;
};

// The format allows no spare byte, so that a file cannot also be something else.
void check_tiling(const InputFile& file, const SafetensorsHeader& header, uint64_t data_start) {
  std::vector<std::tuple<uint64_t, uint64_t, const std::string*>> ranges;
  ranges.reserve(header.entries.size());
  for (const auto& [name, entry] : header.entries) {
    ranges.emplace_back(entry.offset, entry.offset + entry.stored.bytes, &name);
  }
  std::ranges::sort(ranges);
  const FileChecks& check = file.check();
  uint64_t covered = data_start;
  std::string_view previous;
  for (const auto& [begin, end, name] : ranges) {
    if (end > file.size()) {
      check.fail("tensor ", quote(*name), " runs past the end, to byte ", end, " of ", file.size(),
                 ": the file is truncated, or its offsets are wrong");
    }
    if (begin < covered) {
      check.fail("the offsets of tensors ", quote(previous), " and ", quote(*name), " overlap");
    }
    if (begin > covered) check.fail("the offsets leave a gap before tensor ", quote(*name));
    covered = end;
    previous = *name;
  }
  check.that(covered == file.size(), file.size() - covered, " bytes at its end belong to no tensor");
}

}  // namespace

SafetensorsHeader read_safetensors_header(const InputFile& file) {
  if (!starts_like_safetensors(file)) refuse_known_format(file);
  uint64_t length = 0;
  file.check_header(0, sizeof(length));
  file.read(0, &length, sizeof(length));
  const uint64_t data_start = sizeof(length) + length;
  Collector collector(file.check(), data_start);
  walk_json(file, sizeof(length), length,
            [&](JsonPath path, const JsonValue& value) { collector.add(path, value); });
  SafetensorsHeader header = collector.finish();
  check_tiling(file, header, data_start);
  adopt_checksums(file, header);
  return header;
}

StoredTensor as_stored(const Tensor& tensor) {
  return {std::string(name_of(tensor.dtype())),
          tensor.dtype(),
          {tensor.shape().begin(), tensor.shape().end()},
          byte_count(tensor)};
}

std::string format_safetensors_header(const FileChecks& check, const NamedTensors& tensors,
                                      const Metadata& metadata) {
  std::string members;
  const auto add = [&](const std::string& key, const std::string& value) {
    members += (members.empty() ? "" : ",") + checked_json_string(check, key) + ":" + value;
  };
  for (const auto& [key, value] : metadata) add(key, checked_json_string(check, value));
  if (!members.empty()) members = message('"', kMetadataKey, "\":{", members, "}");

  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    check.that(name != kMetadataKey, "the format keeps the name ", kMetadataKey, " for itself");
    const uint64_t begin = std::exchange(offset, offset + byte_count(tensor));
    add(name, message(R"({"dtype":")", name_of(tensor.dtype()), R"(","shape":)", tensor.shape(),
                      R"(,"data_offsets":[)", begin, ",", offset, "]}"));
  }

  // The padding aligns the data, for readers that map the file.
  std::string json = "{" + members + "}";
  json.append(-json.size() % sizeof(double), ' ');
  const uint64_t length = json.size();
  check.that(length <= kMaxHeaderBytes, "the header would take ", length,
             " bytes, over the limit of 100 MB. Store long metadata as a u8 tensor, or use shards");
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + json;
}

}  // namespace backreel::detail
