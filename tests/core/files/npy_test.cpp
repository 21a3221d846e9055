#include "tests/support/foreign_locale.h"
#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using namespace std::string_literals;

constexpr std::array kNpyDTypes{boolean, u8, i8, i16, i32, i64, f16, f32, f64};

std::string header(const std::string& descr, const std::string& shape) {
  return "{'descr': " + descr + ", 'fortran_order': False, 'shape': " + shape + ", }\n";
}

Tensor load_bytes(const std::string& bytes, Device device = Device::cpu()) {
  return load_npy(TemporaryFile(bytes).path(), device);
}

DEVICE_TEST("npy: files from NumPy load, and saving gives their bytes") {
  struct Sample {
    const char* name;
    Tensor values;
    NpyOptions options;
  };
  const Tensor counted = arange(24).reshape({2, 3, 4});
  for (const auto& [name, values, options] : {
           Sample{"f32.npy", counted.to(f32) / 4, {}},
           Sample{"i16_fortran_big_endian.npy",
                  (counted - 12).to(i16),
                  {.big_endian = true, .fortran_order = true}},
           Sample{"f64_scalar_v2.npy", scalar(-2.5, {.dtype = f64}), {.version = 2}},
           Sample{"f16_empty_v3.npy", zeros({0, 3}, {.dtype = f16}), {.version = 3}},
           Sample{"bool.npy", tensor({true, false, true}), {}},
       }) {
    CAPTURE(name);
    const Tensor loaded = load_npy(sample(name), device);
    CHECK((loaded.device() == device && loaded.is_contiguous()));
    expect_same_bits(loaded, values);
    const TemporaryFile file;
    save_npy(file.path(), loaded, options);
    CHECK(file.read() == read_bytes(sample(name)));
  }
}

DEVICE_TEST("npy: any bits in any layout come back, in every format") {
  const TemporaryFile file;
  for_each_seed(150, [&] {
    const Tensor values = any_bits(any_shape(0, 5, 0, 4), any_of(kNpyDTypes)).to(device);
    save_npy(file.path(), any_layout(values), {static_cast<int>(any_between(1, 3)), any_bool(), any_bool()});
    expect_same_bits(load_npy(file.path(), device), values);
  });
}

DEVICE_TEST("npy: an array of several pieces comes back, with bounded scratch memory [slow]") {
  const Tensor values =
      arange(3 * 5 * 1'400'001, {.dtype = i32, .device = device}).reshape({3, 1'400'001, 5});
  const TemporaryFile file;
  for (const bool is_unusual : {false, true}) {
    reset_peak_memory(Device::cpu());
    const size_t before = memory_stats(Device::cpu()).live_bytes;
    save_npy(file.path(), values, {.big_endian = is_unusual, .fortran_order = is_unusual});
    const Tensor loaded = load_npy(file.path(), device);
    const size_t own = device.is_cpu() ? values.numel() * 4 : 0;
    CHECK(memory_stats(Device::cpu()).peak_bytes <= before + own + (16 << 20));
    expect_same_bits(loaded, values);
  }
}

DEVICE_TEST("npy: unsigned types are widened where that is exact") {
  const auto load = [&](const std::string& descr, const std::string& data) {
    return load_bytes(npy_bytes(header(descr, "(2,)"), data), device);
  };
  expect_same_bits(load("'<u2'", "\xff\xff\x01\x00"s), tensor({65535, 1}));
  expect_same_bits(load("'>u2'", "\xff\xfe\x01\x00"s), tensor({65534, 256}));
  expect_same_bits(load("'<u4'", "\xff\xff\xff\xff\x02\0\0\0"s), tensor<int64_t>({4294967295, 2}));
  const std::string zero(8, '\0');
  expect_same_bits(load("'>u8'", "\x7f" + std::string(7, '\xff') + zero), tensor<int64_t>({INT64_MAX, 0}));
  EXPECT_ERROR(load("'>u8'", zero + "\x80" + zero.substr(1)), "the uint64 value 9223372036854775808");
  expect_same_bits(load("'|b1'", "\x07\x00"s), tensor({true, false}));
}

CPU_TEST("npy: headers from other writers load") {
  for (const char* text : {R"({"shape":(1,2),"fortran_order":False,"descr":"u1"})",
                           "{ 'descr' : '=u1' ,\n 'fortran_order' : True , 'shape' : ( 1L, 2L, ) }  \n"}) {
    expect_same_bits(load_bytes(npy_bytes(text, "\x05\x06")), tensor<uint8_t>({5, 6}, {1, 2}));
  }
}

CPU_TEST("npy: the locale changes nothing") {
  const ForeignLocale locale;
  const TemporaryFile file;
  save_npy(file.path(), arange(1234));
  expect_contains(file.read(), "'shape': (1234,)");
  expect_same_bits(load_npy(file.path()), arange(1234));
}

CPU_TEST("npy: a bad header is refused, with the file and the cause") {
  const std::string four(4, '\0');
  const std::string good = npy_bytes(header("'<f4'", "(1,)"), four);
  for (const auto& [bytes, cause] : std::initializer_list<std::pair<std::string, const char*>>{
           {npy_bytes(header("'|O'", "(1,)"), "pickled"), "object array"},
           {npy_bytes(header("[('a', '<f4')]", "(1,)"), four), "structured array"},
           {npy_bytes(header(std::string(1'000'000, '['), "()")), "nested"},
           {npy_bytes(header("'<f4'", std::string(1'000'000, '('))), "nested"},
           {npy_bytes(header("'<c8'", "()"), four + four), "the dtype '<c8', which backreel lacks"},
           {npy_bytes(header("'<V2'", "(2,)"), four), "save it as safetensors"},
           {npy_bytes(header("'\x1b[2J'", "()")), R"('\x1b[2J')"},
           {npy_bytes(header("'<f4'", "(4294967296, 4294967296)")), "overflows"},
           {npy_bytes(header("'<f4'", "(0, 4294967296, 4294967296)")), "overflows"},
           {npy_bytes(header("'<f4'", "(99999999999999999999,)")), "overflows"},
           {npy_bytes(header("'<f4'", "(1000000000000,)"), four), "truncated"},
           {npy_bytes(header("'<f4'", "(-1,)"), four), "expected a size of 0 or more"},
           {npy_bytes(header("'<f4'", "(1,1,1,1,1,1,1,1,1)"), four), "9 axes, but a Tensor has at most 8"},
           {npy_bytes(header("'<f4'", "(), 'shape': ()"), four), "the name 'shape' is repeated"},
           {npy_bytes(header("'<f4'", "(), 'more': 1"), four), "unknown name 'more'"},
           {npy_bytes("{'descr': '<f4', 'shape': ()}", four), "needs descr, fortran_order and shape"},
           {npy_bytes("{'fortran_order': 0}"), "True or False"},
           {npy_bytes(header("'<f4'", "()") + "x", four), "expected nothing more"},
           {good + good, "several arrays, one after another"},
           {good + "\r", "1 bytes at its end belong to no array"},
           {"\x93NUMPY\x04"s + good.substr(7), "npy format 4.0"},
           {good.substr(0, 8) + "\xff\xff\xff\xff", "over the limit of 100 MB"},
           {"1,2,3\n", "not an npy file"}}) {
    const TemporaryFile file(bytes);
    EXPECT_ERROR(load_npy(file.path()), cause);
    EXPECT_ERROR(load_npy(file.path()), "load_npy: '" + file.path() + "': ");
  }
  for (size_t length = 1; length < good.size(); ++length) {
    EXPECT_ERROR(load_bytes(good.substr(0, length)), "truncated");
  }
}

CPU_TEST("npy: what the format lacks is not saved") {
  const TemporaryFile file("old");
  for (const DType dtype : {bf16, f8e4m3fn, f8e5m2}) {
    EXPECT_ERROR(save_npy(file.path(), ones({2}, {.dtype = dtype})),
                 "the format has no " + printed(dtype) + ". Use save_safetensors");
  }
  EXPECT_ERROR(save_npy(file.path(), Tensor{}), "the tensor is undefined");
  EXPECT_ERROR(save_npy(file.path(), ones({2}), {.version = 4}), "must be 1, 2 or 3, but is 4");
  CHECK(file.read() == "old");
}

}  // namespace
}  // namespace backreel::testing
