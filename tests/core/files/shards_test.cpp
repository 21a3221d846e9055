#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

namespace fs = std::filesystem;

TensorMap model(double value) {
  return {{"a", full({2}, value)}, {"b", full({2}, value + 1)}, {"c", full({100}, value + 2)}};
}

std::string index_with(const std::string& members) { return R"({"weight_map": {)" + members + "}}"; }

CPU_TEST("shards: a model is cut, named and indexed as Hugging Face does it") {
  const TemporaryFolder folder;
  const std::string index = folder / "model.safetensors.index.json";
  save_safetensors(index, model(1), {.max_shard_bytes = 16});
  CHECK(folder.names() ==
        "model-00001-of-00002.safetensors model-00002-of-00002.safetensors model.safetensors.index.json");
  CHECK(read_bytes(index) == read_bytes(sample("model.safetensors.index.json")));
  CHECK(load_safetensors(folder / "model-00001-of-00002.safetensors").size() == 2);
  expect_same_tensors(load_safetensors(index), model(1));
  expect_same_tensors(load_safetensors(folder.path()), model(1));
  expect_values(SafetensorsFile(index).load("b"), {2, 2});
}

CPU_TEST("shards: a new save leaves the old shards alone until it is whole, and then removes them") {
  const TemporaryFolder folder;
  const std::string index = folder / "m.safetensors.index.json";
  save_safetensors(index, model(1), {.max_shard_bytes = 16});
  const std::string first_names = folder.names();

  TensorMap fails_late = model(5);
  fails_late["d"] = ones({1});
  fails_late["__metadata__"] = ones({1});
  fails_late["A"] = ones({4});
  EXPECT_ERROR(save_safetensors(index, fails_late, {.max_shard_bytes = 16}), "m-00002-of-00005");
  CHECK(folder.names() == first_names);
  expect_same_tensors(load_safetensors(index), model(1));

  save_safetensors(index, model(5), {.max_shard_bytes = 16});
  CHECK(folder.names() ==
        "m-00001-of-00002.2.safetensors m-00002-of-00002.2.safetensors m.safetensors.index.json");
  expect_same_tensors(load_safetensors(index), model(5));
}

CPU_TEST("shards: a save keeps files that are not its own") {
  const TemporaryFolder folder;
  save_safetensors(folder / "base.safetensors", model(1));
  write_bytes(folder / "m.safetensors.index.json", index_with(R"("a": "base.safetensors")"));
  save_safetensors(folder / "m.safetensors.index.json", model(2));
  write_bytes(folder / "m.index.json", "damaged");
  save_safetensors(folder / "m.index.json", model(3));
  expect_same_tensors(load_safetensors(folder / "base.safetensors"), model(1));
  expect_same_tensors(load_safetensors(folder / "m.safetensors.index.json"), model(2));
  expect_same_tensors(load_safetensors(folder / "m.index.json"), model(3));
}

CPU_TEST("shards: a model survives its index being renamed, or linked to") {
  const TemporaryFolder folder;
  const std::string index = folder / "m.safetensors.index.json";
  save_safetensors(index, model(1));
  fs::rename(index, folder / "best.json");
  save_safetensors(index, model(2));
  expect_same_tensors(load_safetensors(folder / "best.json"), model(1));

  fs::create_symlink(index, folder / "link.index.json");
  EXPECT_ERROR(save_safetensors(folder / "link.index.json", model(3)), "it is a link");
  fs::remove(folder / "link.index.json");
  EXPECT_ERROR(save_safetensors(index, {}), "needs a tensor");
  expect_same_tensors(load_safetensors(folder.path()), model(2));

  fs::remove(folder / "m-00001-of-00001.2.safetensors");
  save_safetensors(index, model(4));
  expect_same_tensors(load_safetensors(index), model(4));
  save_safetensors(folder / "m.safetensors", model(5));
  EXPECT_ERROR(load_safetensors(folder.path()), "Name one file");
}

CPU_TEST("shards: the index decides what is loaded, and links are followed") {
  const TemporaryFolder folder;
  const TemporaryFile blob;
  save_safetensors(blob.path(), model(1));
  fs::create_directory(folder / "parts");
  fs::create_symlink(blob.path(), folder / "parts/..x");
  write_bytes(folder / "index.json", "\xef\xbb\xbf" + index_with("\r\n"
                                                                 R"("b": "parts/..x")"));
  expect_same_tensors(load_safetensors(folder.path()), {{"b", full({2}, 2)}});
}

CPU_TEST("shards: a folder gives its whole model, or an error") {
  const TemporaryFolder folder;
  save_safetensors(folder / "w.index.json", model(1), {.max_shard_bytes = 16});
  write_bytes(folder / "pytorch_model.bin.index.json", index_with(R"("a": "pytorch_model.bin")"));
  expect_same_tensors(load_safetensors(folder.path()), model(1));

  fs::remove(folder / "w.index-00002-of-00002.safetensors");
  EXPECT_ERROR(load_safetensors(folder.path()), "No such file");
  fs::remove(folder / "w.index.json");
  EXPECT_ERROR(load_safetensors(folder.path()),
               "one shard, 'w.index-00001-of-00002.safetensors', and neither");
}

CPU_TEST("shards: a name cannot lead out of the folder") {
  const TemporaryFolder outer;
  save_safetensors(outer / "x", model(1));
  fs::create_directories(outer / "inner/deeper");
  for (const std::string& shard : std::initializer_list<std::string>{
           "../x", "deeper/../../x", outer / "x", "..", R"(..\u0000)", R"(\u002e./x)", ""}) {
    write_bytes(outer / "inner/index.json", index_with(R"("a": ")" + shard + '"'));
    EXPECT_ERROR(load_safetensors(outer / "inner/index.json"), "is not a file within the index's folder");
  }
}

CPU_TEST("shards: a bad index is refused, with the cause") {
  const TemporaryFolder folder;
  EXPECT_ERROR(load_safetensors(folder.path()), "a folder with 0 safetensors files");
  save_safetensors(folder / "x.safetensors", model(1));
  expect_same_tensors(load_safetensors(folder.path()), model(1));
  save_safetensors(folder / "y.safetensors", model(2));
  EXPECT_ERROR(load_safetensors(folder.path()), "a folder with 2 safetensors files");

  for (const auto& [text, cause] : std::initializer_list<std::pair<std::string, const char*>>{
           {index_with(R"("a": "gone")"), "/gone': cannot read it: No such file"},
           {index_with(R"("z": "x.safetensors")"),
            "puts tensor 'z' in the shard 'x.safetensors', which lacks it"},
           {index_with(R"("a": "x.safetensors", "a": "y.safetensors")"), "the name 'a' is repeated"},
           {index_with(R"("a": 1)"), "must map tensors' names to shards' names"},
           {index_with(R"("a": "index.json")"), "index.json': its header would take"},
           {R"({"weight_map": []})", "must map"},
           {R"({"hidden_size": 768})", "it has no weight_map"},
           {R"({"weight_map": {"a": )", "its JSON is not valid"},
           {std::string(1'000'000, '['), "nested"}}) {
    write_bytes(folder / "index.json", text);
    EXPECT_ERROR(load_safetensors(folder / "index.json"), cause);
  }
  fs::resize_file(folder / "index.json", 100'000'001);
  EXPECT_ERROR(load_safetensors(folder / "index.json"), "over the limit of 100 MB");
}

}  // namespace
}  // namespace backreel::testing
