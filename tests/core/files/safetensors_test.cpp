#include <thread>

#include "tests/support/foreign_locale.h"
#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using namespace std::string_literals;

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets +
         "}";
}

std::string file_of(const std::string& entries, size_t data_bytes) {
  return safetensors_bytes("{" + entries + "}", std::string(data_bytes, '\1'));
}

DEVICE_TEST("safetensors: a file from Python loads, in every dtype") {
  const TensorMap loaded = load_safetensors(sample("every_dtype.safetensors"), device);
  CHECK(loaded.size() == kDTypes.size() + 2);
  for (const DType dtype : kDTypes) {
    CHECK(loaded.at(printed(dtype)).device() == device);
    expect_same_bits(loaded.at(printed(dtype)), arange(6).reshape({2, 3}).to(dtype));
  }
  expect_same_bits(loaded.at("scalar"), scalar(-2.5));
  expect_same_bits(loaded.at("empty"), zeros({0, 3}));
  CHECK(SafetensorsFile(sample("every_dtype.safetensors")).metadata() == Metadata{{"note", "café \"x\"\n"}});
}

DEVICE_TEST("safetensors: any bits, layouts, names and metadata come back") {
  constexpr std::array kNames{"", "a.b/c", "\"\\", "\n\t\x1b", "é€🙂", "dtype", "\\  {  "};
  const TemporaryFolder folder;
  for_each_seed(60, [&] {
    TensorMap values;
    TensorMap laid_out;
    SafetensorsOptions options;
    for (int64_t count = any_between(0, 5); count > 0; --count) {
      const std::string name = any_of(kNames) + std::string(any_between(0, 1), '\0');
      values[name] = any_bits(any_shape(0, 4, 0, 4), any_of(kDTypes)).to(device);
      laid_out[name] = any_layout(values[name]);
      if (any_bool()) options.metadata[name] = any_of(kNames);
    }
    if (any_bool() && !values.empty()) options.max_shard_bytes = any_between(0, 200);
    const std::string path = folder / (options.max_shard_bytes ? "index.json" : "one.safetensors");
    save_safetensors(path, laid_out, options);
    expect_same_tensors(load_safetensors(path, device), values);
    options.metadata["format"] = "pt";
    CHECK(SafetensorsFile(path).metadata() == options.metadata);
  });
}

DEVICE_TEST("safetensors: runs of small tensors between large ones come back") {
  TensorMap values;
  for (int i = 100; i < 250; ++i) values[printed(i)] = randn({i % 60 == 0 ? 700'000 : i});
  const TemporaryFile file;
  save_safetensors(file.path(), values);
  expect_same_tensors(load_safetensors(file.path(), device), values);
}

CPU_TEST("safetensors: the bytes saved are aligned, whatever the locale") {
  const ForeignLocale locale;
  const TemporaryFile file;
  save_safetensors(file.path(), {{"a", ones({1001}, {.dtype = u8})}, {"b", tensor<int16_t>({258})}},
                   {.metadata = {{"k", "v"}}});
  const std::string header = R"({"__metadata__":{"format":"pt","k":"v"},)" +
                             entry("b", "I16", "[1]", "[0,2]") + "," +
                             entry("a", "U8", "[1001]", "[2,1003]") + "}";
  CHECK(file.read() ==
        safetensors_bytes(header + std::string(-header.size() % 8, ' '), "\2\1" + std::string(1001, '\1')));
}

CPU_TEST("safetensors: text is escaped only where JSON needs it, in the shortest form") {
  const TemporaryFile file;
  save_safetensors(file.path(), {}, {.metadata = {{"k", "\"\\\b\f\n\r\t\0\x1f /\x7f\u0080é🙂"s}}});
  expect_contains(file.read(), R"("k":"\"\\\b\f\n\r\t\u0000\u001f /)" + "\x7f\u0080é🙂\"}"s);
}

GPU_TEST("safetensors: another thread may drop a loaded tensor during a capture") {
  const TemporaryFile file;
  save_safetensors(file.path(), {{"x", ones({1025, 1025})}});
  TensorMap loaded = load_safetensors(file.path(), device);
  const Function doubled = capture(device, [&](const Tensors& in) {
    Tensor result = in[0] + in[0];
    std::thread([&] { loaded.clear(); }).join();
    return result;
  });
  for (const double value : {1, 2, 3}) expect_values(doubled({floats({value}, {1}, device)}), {2 * value});
  CHECK(loaded.empty());
}

DEVICE_TEST("safetensors: listing loads nothing, and a tensor takes exactly its bytes") {
  const TemporaryFile saved;
  save_safetensors(saved.path(),
                   {{"big", ones({1025, 257}, {.requires_grad = true})}, {"other", ones({999})}});
  reset_peak_memory(device);
  const size_t before = memory_stats(device).live_bytes;
  const SafetensorsFile file(saved.path());
  const StoredTensor& big = file.tensors().at("big");
  CHECK((big.stored_dtype == "F32" && big.dtype == f32 && big.shape == std::vector<int64_t>{1025, 257}));
  CHECK(memory_stats(device).peak_bytes == before);

  save_safetensors(saved.path(), {});  // What is open stays as it was.
  const Tensor loaded = file.load("big", device);
  CHECK(memory_stats(device).peak_bytes == before + big.bytes);
  CHECK(!loaded.requires_grad());
  expect_same_bits(loaded, ones({1025, 257}));
  EXPECT_ERROR(file.load("absent"), "it has no tensor 'absent'");
}

CPU_TEST("safetensors: a file says that its format is pt, unless it is given another") {
  const TemporaryFile file(safetensors_bytes(R"({"__metadata__":{"format":"pt"}})"));
  save_safetensors(file.path(), load_safetensors(file.path()));
  CHECK(SafetensorsFile(file.path()).metadata() == Metadata{{"format", "pt"}});
  save_safetensors(file.path(), {}, {.metadata = {{"format", "mlx"}}});
  CHECK(SafetensorsFile(file.path()).metadata() == Metadata{{"format", "mlx"}});
}

DEVICE_TEST("safetensors: the dtypes that backreel lacks load in their documented forms") {
  const auto expect_load = [&](const char* stored, const char* shape, const std::string& bytes,
                               const Tensor& values, DType dtype) {
    CAPTURE(stored);
    const std::string header = "{" + entry("x", stored, shape, "[0," + printed(bytes.size()) + "]") + "}";
    const Tensor loaded =
        load_safetensors(TemporaryFile(safetensors_bytes(header, bytes)).path(), device).at("x");
    CHECK((loaded.dtype() == dtype && loaded.shape() == values.shape()));
    expect_values(loaded, values.to_vector<double>());
  };
  expect_load("U16", "[2]", "\xff\xff\1\0"s, tensor({65535, 1}), i32);
  expect_load("U32", "[1]", "\xff\xff\xff\xff", tensor({4294967295.0}), i64);
  expect_load("U64", "[1]", "\0\0\0\0\0\0\0\x40"s, tensor({0x1p62}), i64);
  expect_load("F8_E8M0", "[4]", "\0\x7f\xfe\xff"s, tensor({0x1p-127, 1.0, 0x1p127, kNan}), bf16);
  expect_load("F8_E4M3FNUZ", "[4]", "\1\x40\xff\x80", tensor({0x1p-10, 1.0, -240.0, kNan}), bf16);
  expect_load("F8_E5M2FNUZ", "[4]", "\1\x40\xff\x80", tensor({0x1p-17, 1.0, -57344.0, kNan}), bf16);
  expect_load("F4", "[2,5]", "\x10\x32\x54\x76\xf9",
              floats({0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -6}, {2, 5}, Device::cpu()), f8e4m3fn);
  expect_load("F6_E2M3", "[2,2]", "\1\2\3", tensor({1, 2, 3}), u8);
  expect_load("C64", "[1]", "\0\0\x80\x3f\0\0\0\xc0"s, floats({1, -2}, {1, 2}, Device::cpu()), f32);
}

DEVICE_TEST("safetensors: F4 is read in pieces that may start inside a byte [slow]") {
  constexpr int64_t kRow = (1 << 23) + 1;
  const TemporaryFile file(
      safetensors_bytes("{" + entry("x", "F4", printed(Shape{2, kRow}), printed(Shape{0, kRow})) + "}",
                        std::string(kRow, '\x42')));
  const Tensor loaded = zeros({2, kRow}, {.dtype = bf16, .device = device});
  load_parameters(file.path(), {{"x", loaded}});
  expect_exact(loaded.reshape({kRow, 2}), tensor({1.0F, 2.0F}).expand({kRow, 2}));
}

CPU_TEST("safetensors: what a Tensor cannot hold is named, and does not stop the others") {
  const TemporaryFile saved(file_of(
      entry("wide", "U31", "[1]", "[0,4]") + "," + entry("new", "F3", "[4]", "[4,6]") + "," +
          entry("deep", "U8", "[1,1,1,1,1,1,1,1,1]", "[6,7]") + "," + entry("fine", "I16", "[]", "[7,9]"),
      9));
  const SafetensorsFile file(saved.path());
  CHECK((file.tensors().size() == 4 && !file.tensors().at("new").dtype));
  expect_values(file.load("fine"), {257});
  EXPECT_ERROR(file.load("wide"), "tensor 'wide' has the dtype 'U31', which this release does not know");
  EXPECT_ERROR(file.load("new"), "'F3'");
  EXPECT_ERROR(load_safetensors(saved.path()), "tensor 'deep' has 9 axes");
}

CPU_TEST("safetensors: a temporary file can be listed in a loop") {
  uint64_t bytes = 0;
  for (const auto& [name, stored] : SafetensorsFile(sample("every_dtype.safetensors")).tensors()) {
    bytes += stored.bytes;
  }
  CHECK(bytes == 214);
}

CPU_TEST("safetensors: headers from other writers load") {
  const std::string member =
      R"( "x" : {"data_offsets":[0,4], "more":{"shape":[-1]}, "shape":[2], "dtype":"I16"})";
  // A length of 640 starts as a pickle does.
  for (const size_t length : {131, 640, 1'000'000}) {
    for (const char* start : {"{", R"( {"__metadata__":null,)"}) {
      std::string header = start + member + "}";
      header.resize(length, ' ');
      expect_values(load_safetensors(TemporaryFile(safetensors_bytes(header, "\1\0\2\0"s)).path()).at("x"),
                    {1, 2});
    }
  }
}

CPU_TEST("safetensors: a bad file is refused, with its name and the cause, before any allocation") {
  const std::string a = entry("a", "F32", "[1]", "[0,4]");
  const auto one = [](const std::string& shape, const std::string& offsets) {
    return file_of(entry("a", "F32", shape, offsets), 4);
  };
  std::string long_shape = "[1";
  for (int i = 0; i < 100'000; ++i) long_shape += ",1";
  reset_peak_memory(Device::cpu());
  for (const auto& [bytes, cause] : std::initializer_list<std::pair<std::string, const char*>>{
           {one("[2]", "[0,4]"), "tensor 'a' is f32[2], which takes 8 bytes, but its offsets give it 4"},
           {file_of(entry("a", "F4", "[3]", "[0,2]"), 2), "which ends inside a byte"},
           {file_of(entry("a", "U16", "[2]", "[0,8]"), 8), "which takes 4 bytes"},
           {one("[]", "[0,8]"), "which takes 4 bytes"},
           {one("[1000000000000]", "[0,4000000000000]"), "tensor 'a' runs past the end"},
           {one("[1]", "[9223372036854775803,9223372036854775807]"), "runs past the end"},
           {one("[1]", "[18446744073709551612,0]"), "overflows"},
           {one("[1]", "[4,0]"), "run backwards"},
           {one("[1]", "[0,4,8]"), "two data_offsets"},
           {one("[4611686018427387905,1]", "[0,4]"), "the size of tensor 'a' overflows"},
           {one("[0,4294967296,4294967296]", "[0,0]"), "overflows"},
           {one("[-1]", "[0,4]"), "'-1' in its shape is negative"},
           {one("[1.0]", "[0,4]"), "not a whole number"},
           {one("1", "[0,4]"), "its shape must be a list"},
           {one(long_shape + "]", "[0,4]"), "its shape has over 64 entries"},
           {one(std::string(1'000'000, '['), ""), "nested"},
           {file_of(R"("a":{"more":)" + std::string(1'000'000, '['), 0), "nested more than 16 levels"},
           {file_of(a + "," + entry("b", "I16", "[2]", "[2,6]"), 6),
            "the offsets of tensors 'a' and 'b' overlap"},
           {file_of(a + "," + entry("b", "F32", "[1]", "[0,4]"), 4), "overlap"},
           {file_of(a + "," + entry("b", "U8", "[1]", "[5,6]"), 6), "a gap before tensor 'b'"},
           {file_of(a, 6), "2 bytes at its end belong to no tensor"},
           {file_of(a + "," + entry("\\u0061", "F32", "[1]", "[4,8]"), 8), "the name 'a' is repeated"},
           {file_of(R"("a":{"shape":[],"shape":[]})", 0), "the name 'shape' is repeated"},
           {file_of(R"("\u001b[2J\u009b":{"dtype":"F32"})", 0),
            R"(tensor '\x1b[2J\xc2\x9b' needs a dtype, a shape)"},
           {file_of(R"("a":{"dtype":4})", 0), "its dtype must be a string"},
           {file_of(R"("a":[])", 0), "its entry must be an object"},
           {file_of(R"("__metadata__":{"k":1})", 0), "its metadata must map names to strings"},
           {file_of("\"\xff\":{}", 0), "its JSON is not valid"},
           {file_of(a + ",", 4), "its JSON is not valid"},
           {file_of(std::string(1'000'000, '\n') + "x", 0), "over 100000 bytes without a name"},
           {safetensors_bytes("{}\0junk"s), "a NUL byte"},
           {file_of(R"("first":{},"second":{"shape":0})", 0), "tensor 'first' needs a dtype"},
           {safetensors_bytes("[]"), "not a JSON object"},
           {"\x01\xe1\xf5\x05\0\0\0\0{}"s, "100000001 bytes, over the limit of 100 MB"},
           {std::string(8, '\xff') + "{}", "over the limit of 100 MB"}}) {
    const TemporaryFile file(bytes);
    EXPECT_ERROR(load_safetensors(file.path()), cause);
    EXPECT_ERROR(load_safetensors(file.path()), "load_safetensors: '" + file.path() + "': ");
  }
  const std::string good = file_of(a, 4);
  for (size_t length = 1; length < good.size(); ++length) {
    EXPECT_ERROR(load_safetensors(TemporaryFile(good.substr(0, length)).path()), "truncated");
  }
  CHECK(memory_stats(Device::cpu()).peak_bytes == memory_stats(Device::cpu()).live_bytes);
}

CPU_TEST("safetensors: a file that shrinks after it was opened is an error") {
  const TemporaryFile saved(file_of(entry("a", "F32", "[1]", "[0,4]"), 4));
  const SafetensorsFile file(saved.path());
  write_bytes(saved.path(), "");
  EXPECT_ERROR(file.load("a"), "truncated while it was being read");
}

CPU_TEST("safetensors: what could not be read back is not saved") {
  const TemporaryFile file("old");
  const Tensor x = ones({1});
  EXPECT_ERROR(save_safetensors(file.path(), {{"x", Tensor{}}}), "tensor 'x' is undefined");
  EXPECT_ERROR(save_safetensors(file.path(), {{"__metadata__", x}}), "keeps the name __metadata__");
  EXPECT_ERROR(save_safetensors(file.path(), {{"\xff", x}}), R"(must be UTF-8, but '\xff' is not)");
  // Truncated, overlong, a surrogate, and past U+10FFFF.
  for (const char* text :
       {"\xc0", "a\xe2\x82", "\xc1\xbf", "\xe0\x9f\xbf", "\xed\xa0\x80", "\xf4\x90\x80\x80"}) {
    EXPECT_ERROR(save_safetensors(file.path(), {}, {.metadata = {{"k", text}}}), "must be UTF-8");
  }
  EXPECT_ERROR(save_safetensors(file.path(), {}, {.max_shard_bytes = 1}), "needs the path of an index");
  CHECK(file.read() == "old");
}

GPU_TEST("safetensors: a captured function cannot load or save") {
  const TemporaryFile file;
  const Function saves = [&](const Tensors& in) {
    save_safetensors(file.path(), {{"x", in[0]}});
    return in[0];
  };
  EXPECT_ERROR(capture(device, saves)({ones({2}, {.device = device})}),
               "save_safetensors: inside a captured");
}

}  // namespace
}  // namespace backreel::testing
