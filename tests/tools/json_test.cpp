#include <nlohmann/json.hpp>

#include "tests/tools/check_testing.h"

namespace backreel::testing::checking {
namespace {

using Json = nlohmann::json;

Json json_from(const Arguments& arguments, int status) {
  std::ostringstream out;
  std::ostringstream errors;
  CHECK(checker::run(arguments, out, errors) == status);
  CHECK(errors.str().empty() == (status != kRefuses));
  return Json::parse(out.str());
}

CPU_TEST("backreel-check: --json gives an op's rows and remarks") {
  const TemporaryFile file;
  TensorMap tensors{{"x", tensor({0.0, 10.0})},
                    {"y", tensor({1.0, 12.0})},
                    {"indices", tensor({0, 1})},
                    {"squared_distances", tensor({1.0, 4.0})}};
  save_safetensors(file.path(), tensors);
  CHECK(json_from({"--json", "nearest", file.path()}, kPasses).at("passed") == true);

  tensors["squared_distances"] = tensor({1.0, kNan});
  save_safetensors(file.path(), tensors);
  const Json json = json_from({"nearest", file.path(), "--json"}, kFails);
  CHECK(json.at("passed") == false);
  CHECK(json.at("tensors") == Json::parse(R"([
      {"name": "indices", "shape": [2], "max_abs_error": 0, "error_ratio": 0, "mismatches": 0, "result": "ok"},
      {"name": "squared_distances", "shape": [2], "max_abs_error": null, "error_ratio": null, "mismatches": 1,
       "result": "FAILED"}])"));
  CHECK(json.at("remarks").at(0).at("name") == "squared_distances");
  expect_contains(json.at("remarks").at(0).at("text").get<std::string>(), "1 of 2 elements");
}

CPU_TEST("backreel-check: --json keeps any name as it is") {
  const std::string name = "\"},\\\n\x1b\xc3\xa9";
  const TemporaryFile file;
  save_safetensors(file.path(), {{name, ones({2, 3})}}, {.metadata = {{name, name}}});
  CHECK(json_from({"compare", file.path(), file.path(), "--json"}, kPasses).at("tensors").at(0).at("name") ==
        name);
  const Json listing = json_from({"list", file.path(), "--json"}, kPasses);
  const Json entry{
      {"name", name}, {"stored_as", "F32"}, {"loads_as", "f32"}, {"shape", {2, 3}}, {"bytes", 24}};
  CHECK(listing.at("tensors") == Json::array({entry}));
  CHECK(listing.at("metadata").at(name) == name);

  const TemporaryFolder folder;
  save_npy(folder / "\xff.npy", ones({1}));
  CHECK(json_from({"list", folder.path(), "--json"}, kPasses).at("tensors").at(0).at("name") ==
        "\xef\xbf\xbd");
}

CPU_TEST("backreel-check: --json also reports bad input") {
  const auto expect_error = [](const Arguments& arguments, const std::string& cause) {
    const Json json = json_from(arguments, kRefuses);
    CHECK(json.at("passed") == false);
    expect_contains(json.at("error").get<std::string>(), cause);
  };
  for (const char* command :
       {"gmm", "moe", "token_shift", "rwkv7", "nearest", "knn", "topk", "topk_selector", "list"}) {
    expect_error({command, "no \"such\" file", "--json"}, "no \"such\" file");
  }
  expect_error({"gmm", "--frobnicate", "x", "--json"}, "--frobnicate");
  expect_error({"--json"}, "there is no command");
}

}  // namespace
}  // namespace backreel::testing::checking
