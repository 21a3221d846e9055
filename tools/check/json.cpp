#include "tools/check/json.h"

#include <nlohmann/json.hpp>

#include <ostream>

namespace checker {
namespace {

using Json = nlohmann::ordered_json;

// In ASCII, which is safe on any terminal. A file's name need not be UTF-8.
void print(std::ostream& out, const Json& json) {
  out << json.dump(-1, ' ', true, Json::error_handler_t::replace) << '\n';
}

}  // namespace

void print_json_verdict(std::ostream& out, bool passed, const std::vector<br::CheckReport::Row>& rows,
                        const std::vector<Remark>& remarks) {
  Json json{{"passed", passed}, {"tensors", Json::array()}, {"remarks", Json::array()}};
  for (const br::CheckReport::Row& row : rows) {
    json["tensors"].push_back({{"name", row.name},
                               {"shape", std::vector(row.shape.begin(), row.shape.end())},
                               {"max_abs_error", row.max_abs_error},
                               {"error_ratio", row.error_ratio},
                               {"mismatches", row.mismatches},
                               {"result", br::detail::result_of(row)}});
  }
  for (const auto& [name, text] : remarks) json["remarks"].push_back({{"name", name}, {"text", text}});
  print(out, json);
}

void print_json_listing(std::ostream& out, const Source& source) {
  Json json{{"tensors", Json::array()}, {"metadata", source.metadata()}, {"not_read", source.unread()}};
  for (const auto& [name, stored] : source.tensors()) {
    json["tensors"].push_back(
        {{"name", name},
         {"stored_as", stored.stored_dtype},
         {"loads_as", stored.dtype && is_loadable(stored) ? Json(message(*stored.dtype)) : Json()},
         {"shape", stored.shape},
         {"bytes", stored.bytes}});
  }
  print(out, json);
}

void print_json_error(std::ostream& out, const std::string& cause) {
  print(out, {{"passed", false}, {"error", cause}});
}

}  // namespace checker
