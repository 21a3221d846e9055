#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

template <class... Numbers>
std::string little_endian(Numbers... numbers) {
  return (std::string(reinterpret_cast<const char*>(&numbers), sizeof(numbers)) + ...);
}

struct Member {
  std::string name, bytes;
  uint16_t method = 0;
  uint32_t size = bytes.size(), packed_size = bytes.size();
};

uint32_t crc_of(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const uint8_t byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0xedb88320);
  }
  return ~crc;
}

// An archive that says of its members whatever a test needs.
std::string zip_bytes(const std::vector<Member>& members) {
  std::string body;
  std::string directory;
  for (const auto& [name, bytes, method, size, packed_size] : members) {
    const std::string fields =
        little_endian(20U, method, 0U, crc_of(bytes), packed_size, size, static_cast<uint32_t>(name.size()));
    directory += "PK\1\2\x14\3" + fields + std::string(10, '\0');
    directory += little_endian(static_cast<uint32_t>(body.size())) + name;
    body.append("PK\3\4").append(fields).append(name).append(bytes);
  }
  const auto count = static_cast<uint16_t>(members.size());
  return body + directory + "PK\5\6" +
         little_endian(0U, count, count, static_cast<uint32_t>(directory.size()),
                       static_cast<uint32_t>(body.size()), uint16_t{0});
}

TensorMap sample_arrays() {
  return {{"arr_0", arange(24).reshape({2, 3, 4}).to(f32) / 4},
          {"fortran/é", arange(6).reshape({2, 3}).to(i16)},
          {"wide", tensor({65535})},
          {"empty", zeros({0, 3}, {.dtype = f64})}};
}

DEVICE_TEST("npz: archives from NumPy load, stored, compressed and as zip64") {
  for (const char* name : {"stored.npz", "compressed_zip64.npz"}) {
    const TensorMap loaded = load_npz(sample(name), device);
    expect_same_tensors(loaded, sample_arrays());
    CHECK(loaded.at("wide").device() == device);
  }
}

CPU_TEST("npz: an empty archive and a zipped folder load") {
  CHECK(load_npz(TemporaryFile(zip_bytes({})).path()).empty());
  const TemporaryFile file(
      zip_bytes({{"d/", ""}, {"d/b.npy", read_bytes(sample("bool.npy"))}, {"__MACOSX/d/._b.npy", "junk"}}));
  expect_same_tensors(load_npz(file.path()), {{"d/b", tensor({true, false, true})}});
}

CPU_TEST("npz: a bad archive is refused, with the file and the cause, before any allocation") {
  const Member good{"a.npy", read_bytes(sample("f32.npy"))};
  const std::string huge = npy_bytes("{'descr': '<f4', 'fortran_order': False, 'shape': (1000000000,)}");
  const auto huge_size = static_cast<uint32_t>(huge.size() + 4'000'000'000);
  const std::string objects = npy_bytes("{'descr': '|O', 'fortran_order': False, 'shape': ()}", "pickled");
  reset_peak_memory(Device::cpu());
  for (const auto& [bytes, cause] : std::initializer_list<std::pair<std::string, const char*>>{
           {zip_bytes({good, {"b.npy", huge}}), "/b.npy': it is truncated"},
           {zip_bytes({good, {"b.npy", huge, 0, huge_size}}), "'b.npy' cannot have 4000000"},
           {zip_bytes({good, {"b.npy", huge, 8, huge_size}}), "'b.npy' cannot have 4000000"},
           {zip_bytes({good, {"b.npy", huge, 0, huge_size, huge_size}}), "overlap, or run past its end"},
           {zip_bytes({good, {"b.npy", good.bytes + std::string(9999, '\0')}}), "9999 bytes at its end"},
           {zip_bytes({good, {"b.npy", objects}}), "/b.npy': it is an object array"},
           {zip_bytes({good, {"b.npy", huge, 12}}), "another method than NumPy's"},
           {zip_bytes({good, {"notes\n.txt", "x"}}), R"('notes\x0a.txt', which is not an npy file)"},
           {zip_bytes({good, good}), "the name 'a.npy' is repeated"},
           {zip_bytes({{"model/data.pkl", "x"}}), "a pickle from torch.save"},
           {zip_bytes({good}).substr(0, 200), "truncated"},
           {good.bytes, "Use load_npy"},
           {"1,2,3\n", "not an npz file"}}) {
    const TemporaryFile file(bytes);
    EXPECT_ERROR(load_npz(file.path()), cause);
    EXPECT_ERROR(load_npz(file.path()), "load_npz: '" + file.path());
  }
  CHECK(memory_stats(Device::cpu()).peak_bytes == memory_stats(Device::cpu()).live_bytes);
}

CPU_TEST("npz: a flipped bit never gives other values") {
  const TensorMap expected = sample_arrays();
  for (const char* name : {"stored.npz", "compressed_zip64.npz"}) {
    const TemporaryFile file(read_bytes(sample(name)));
    const size_t bits = 8 * file.read().size();
    for (size_t bit = 0; bit < bits; bit += 7) {
      CAPTURE(bit);
      flip_bit(file.path(), bit);
      TensorMap loaded = expected;
      error_from([&] { loaded = load_npz(file.path()); });
      CHECK(loaded.size() == expected.size());
      // A zip archive's CRCs leave out the names.
      for (const auto& [array, values] : expected) {
        if (loaded.contains(array)) expect_same_bits(loaded.at(array), values);
      }
      flip_bit(file.path(), bit);
    }
  }
}

}  // namespace
}  // namespace backreel::testing
