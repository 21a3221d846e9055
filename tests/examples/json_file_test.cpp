#include "examples/published_model/json_file.h"

#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using published::JsonFile;

// What `use` throws for a file with this text, after the file's name.
std::string error_of(
    std::string_view text, const std::function<void(const JsonFile&)>& use = [](const JsonFile&) {}) {
  const TemporaryFile file(text);
  try {
    use(JsonFile(file.path()));
  } catch (const std::runtime_error& error) {
    const std::string name = "'" + file.path() + "': ";
    const std::string message = error.what();
    REQUIRE(message.starts_with(name));
    return message.substr(name.size());
  }
  return "";
}

CPU_TEST("settings: values are read by type, and null is not set") {
  const TemporaryFile saved(
      "\xef\xbb\xbf{\"z\": 3,\r\n \"a\": {\"on\": true, \"eps\": 1e-5, \"name\": \"caf\\u00e9\"},"
      " \"ids\": [4, 5], \"none\": null}\r\n");
  const JsonFile file(saved.path());
  CHECK(file["z"].integer(3, 3) == 3);
  CHECK(file["z"].number() == 3);
  CHECK(file["a"]["on"].boolean_or(false));
  CHECK(file["a"]["eps"].number_or(1) == 1e-5);
  CHECK(file["a"]["name"].string() == "café");
  CHECK(file["a"].members().at(0).key() == "eps");
  CHECK(file["ids"].items().at(1).integer(0, 9) == 5);
  CHECK(file["none"]["deeper"].string_or("fallback") == "fallback");
  CHECK(file["absent"].items().empty());
  CHECK_NOTHROW(file.check_all_read());
}

CPU_TEST("settings: an error names the keys, the value and what is needed") {
  const std::string_view text =
      R"({"a": {"list": [1, "x\u001b"], "big": 18446744073709551615}, "half": 0.5, "off": null})";
  using File = const JsonFile&;
  CHECK(error_of(text, [](File f) { f["a"]["list"].items()[1].number(); }) ==
        R"(a.list[1] is "x\x1b", but it must be a number)");
  CHECK(error_of(text, [](File f) { f["half"].integer(0, 9); }) ==
        "half is 0.5, but it must be a whole number from 0 to 9");
  expect_contains(error_of(text, [](File f) { f["a"]["big"].integer(-9, 9); }), "a.big is 1.8");
  expect_contains(error_of(text, [](File f) { f["a"]["list"].items()[0].integer(2, 9); }),
                  "a.list[0] is 1, but");
  CHECK(error_of(text, [](File f) { f["b"]["c"].boolean(); }) ==
        "b.c is missing, but it must be true or false");
  CHECK(error_of(text, [](File f) { f["off"].string(); }) == "off is null, but it must be a string");
  CHECK(error_of(text, [](File f) { f["half"]["c"]; }) == "half is 0.5, but it must be an object");
  CHECK(error_of(text, [](File f) { f["a"].items(); }) == "a is an object, but it must be a list");
}

CPU_TEST("settings: only the implemented value passes") {
  const auto required = [](const std::string& value, std::string_view json) {
    return error_of("{\"a\": " + value + "}", [&](const JsonFile& file) { file["a"].require(json); });
  };
  CHECK(required("0.0", "0").empty());
  CHECK(required("null", "false").empty());
  CHECK(required(R"("silu")", R"("silu")").empty());
  CHECK(required(R"("gelu")", R"("silu")") == R"(a is "gelu", but only "silu" is implemented)");
  CHECK(required("0", "false") == "a is 0, but only false is implemented");
  CHECK(required("0.1", "0") == "a is 0.1, but only 0 is implemented");
  CHECK(required("{}", "null") == "a is an object, but only null is implemented");
}

CPU_TEST("settings: keys that nobody read are named") {
  const auto read_some = [](const JsonFile& file) {
    file["a"]["b"].number();
    file["notes"].ignore();
    file.check_all_read();
  };
  CHECK(error_of(R"({"a": {"b": 1}, "notes": {"c": [1]}})", read_some).empty());
  CHECK(error_of(R"({"a": {"b": 1, "c": {"d": 2}}, "e": null})", read_some) == "a.c, e are not implemented");
}

CPU_TEST("settings: a file that is not one clean object is refused") {
  using namespace std::string_view_literals;
  CHECK(error_of(R"({"a": {"b": 1, "c": 2, "b": 1}})") == "a.b is given twice");
  CHECK(error_of("[]") == "it holds a list, not an object");
  expect_contains(error_of("{\"a\": 1,\n}"), "its JSON is not valid: parse error at line 2");
  expect_contains(error_of(""), "its JSON is not valid");
  expect_contains(error_of("{} {}"), "its JSON is not valid");
  expect_contains(error_of("{}\0{"sv), "NUL");
  expect_contains(error_of(std::string(100'000, '[')), "nested more than 32 levels");
  const TemporaryFolder folder;
  CHECK_THROWS_WITH(JsonFile(folder / "a.json"),
                    ("cannot read '" + folder / "a.json" + "': No such file or directory").c_str());
}

}  // namespace
}  // namespace backreel::testing
