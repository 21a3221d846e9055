#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// The values are those of Python's xxhash, by the manual's definition.
DEVICE_TEST("checksums: they are those of the format, for any layout") {
  constexpr std::array<uint64_t, 3> kExpected{0x2d06800538d394c2, 0x662fe0b1757298ee, 0xa766d6d0706e7890};
  const Tensor values = arange(5 * 1'000'003, {.dtype = i32, .device = device}).reshape({5, -1});
  const TemporaryFile file;
  save_safetensors(file.path(),
                   {{"x", values.transpose(0, 1).contiguous().transpose(0, 1)}, {"empty", zeros({0})}},
                   {.metadata = {{"backreel/version", "2"}}});
  CHECK(file.read().ends_with({reinterpret_cast<const char*>(kExpected.data()), sizeof(kExpected)}));
  expect_same_bits(load_safetensors(file.path(), device).at("x"), values);
}

CPU_TEST("checksums: any flipped bit is an error, or harmless") {
  const Tensor weight = leaf(tensor({1.0F, 2.0F}));
  SGD optimizer({weight}, {.momentum = 0.5});
  TrainingState state{{{"w", weight}}, {&optimizer}, 3, {{"e", ones({1})}}, {{"k", "v"}}};
  const TemporaryFile file;
  save_checkpoint(file.path(), state);
  const size_t bits = 8 * file.read().size();
  const TensorMap tensors = load_safetensors(file.path());
  const Metadata metadata = SafetensorsFile(file.path()).metadata();
  const auto succeeds = [](const auto& load) { return !error_from(load).starts_with("load_"); };
  for (size_t bit = 0; bit < bits; ++bit) {
    CAPTURE(bit);
    flip_bit(file.path(), bit);
    if (succeeds([&] { load_checkpoint(file.path(), state); })) {
      expect_same_tensors(load_safetensors(file.path()), tensors);
      CHECK(SafetensorsFile(file.path()).metadata() == metadata);
    }
    // Whether it throws or not, the weight must keep the value that was saved.
    succeeds([&] { load_parameters(file.path(), state.parameters); });
    expect_values(weight, {1, 2});
    flip_bit(file.path(), bit);
  }
}

DEVICE_TEST("checksums: every way to load names the damaged tensor, and changes nothing") {
  const TemporaryFile file;
  save_checkpoint(file.path(), {{{"a", ones({9})}, {"b", ones({300'000})}}});
  std::string bytes = file.read();
  write_bytes(file.path(), bytes.replace(bytes.size() / 2, bytes.size() / 4, bytes.size() / 4, '\0'));
  TrainingState state{{{"a", zeros({9}, {.device = device})}, {"b", zeros({300'000}, {.device = device})}}};
  const char* cause = "it is damaged: tensor 'b' does not match its checksum";
  EXPECT_ERROR(load_checkpoint(file.path(), state), cause);
  EXPECT_ERROR(load_parameters(file.path(), state.parameters), cause);
  EXPECT_ERROR(load_safetensors(file.path(), device), cause);
  EXPECT_ERROR(SafetensorsFile(file.path()).load("b"), cause);
  expect_same_tensors(state.parameters, {{"a", zeros({9})}, {"b", zeros({300'000})}});
  expect_same_bits(SafetensorsFile(file.path()).load("a"), ones({9}));
}

CPU_TEST("checksums: damage to their own names cannot turn them off") {
  const TemporaryFile saved;
  save_checkpoint(saved.path(), {{{"a", ones({1})}}});
  for (const auto& [from, to] : {std::pair<std::string, std::string>{R"(version":"2)", R"(version":"1)"},
                                 {"version", "versiom"},
                                 {"checksums", "checksumr"},
                                 {"F32", "I32"}}) {
    std::string bytes = saved.read();
    const TemporaryFile file(bytes.replace(bytes.find(from), from.size(), to));
    EXPECT_ERROR(load_parameters(file.path(), {}), "its header does not match its checksum");
  }
}

CPU_TEST("checksums: a checkpoint that is edited or cut into shards gets new ones") {
  const TemporaryFolder folder;
  TrainingState state{{{"a", ones({4})}, {"b", ones({4})}}};
  save_checkpoint(folder / "run", state);
  TensorMap tensors = load_safetensors(folder / "run");
  tensors["a"] = full({4}, 2);
  save_safetensors(folder / "index.json", tensors, {SafetensorsFile(folder / "run").metadata(), 16});
  load_checkpoint(folder / "index.json", state);
  expect_values(state.parameters.at("a"), {2, 2, 2, 2});

  const std::string shard = folder / "index-00001-of-00004.safetensors";
  std::string bytes = read_bytes(shard);
  ++bytes[bytes.size() - 17];
  write_bytes(shard, bytes);
  EXPECT_ERROR(load_checkpoint(folder / "index.json", state),
               "00004.safetensors': it is damaged: tensor 'a'");
  EXPECT_ERROR(save_safetensors(folder / "x", {{"backreel/checksums", ones({1})}}), "is a checkpoint's own");
}

}  // namespace
}  // namespace backreel::testing
