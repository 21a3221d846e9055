#include "json_file.h"

#include <backreel/backreel.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <stdexcept>
#include <system_error>
#include <utility>
#include <variant>

namespace published {

struct JsonNode {
  struct List {};
  struct Object {};
  enum class Use : std::uint8_t { none, read, ignored };
  using Value = std::variant<std::nullptr_t, bool, std::int64_t, double, std::string, List, Object>;

  Value value;
  const JsonNode* parent = nullptr;
  // A list's item has its index here, and the root has the file's path.
  std::string key;
  // An object's are sorted by key.
  std::vector<std::unique_ptr<JsonNode>> children;
  mutable Use use = Use::none;

  template <typename T>
  bool is() const {
    return std::holds_alternative<T>(value);
  }
};

namespace {

using Json = nlohmann::json;
using Use = JsonNode::Use;

// The file's own text, made safe and short enough for a message.
std::string shown(std::string_view text) {
  constexpr std::size_t kMaxBytes = 200;
  return backreel::printable(text.substr(0, kMaxBytes)) + (text.size() > kMaxBytes ? "..." : "");
}

std::string keys_to(const JsonNode& node) {
  if (node.parent == nullptr) return "";
  if (node.parent->is<JsonNode::List>()) return keys_to(*node.parent) + "[" + node.key + "]";
  return (node.parent->parent == nullptr ? "" : keys_to(*node.parent) + ".") + shown(node.key);
}

[[noreturn]] void fail_in_file(const JsonNode& node, const std::string& problem) {
  if (node.parent != nullptr) fail_in_file(*node.parent, problem);
  throw std::runtime_error("'" + backreel::printable(node.key) + "': " + problem);
}

std::string written(const JsonNode& node) {
  if (const auto* text = std::get_if<std::string>(&node.value)) return '"' + shown(*text) + '"';
  if (const auto* flag = std::get_if<bool>(&node.value)) return *flag ? "true" : "false";
  if (const auto* whole = std::get_if<std::int64_t>(&node.value)) return std::to_string(*whole);
  if (const auto* number = std::get_if<double>(&node.value)) return Json(*number).dump();
  if (node.is<JsonNode::List>()) return "a list";
  return node.is<JsonNode::Object>() ? "an object" : "null";
}

const std::string& key_of(const std::unique_ptr<JsonNode>& node) { return node->key; }

// nlohmann's own tree would keep the last of a repeated key, and has nowhere to note what was read.
class TreeBuilder final : public Json::json_sax_t {
 public:
  explicit TreeBuilder(JsonNode& root) : root_(root) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(std::int64_t value) override { return add(value); }
  bool number_unsigned(std::uint64_t value) override {
    return std::in_range<std::int64_t>(value) ? add(static_cast<std::int64_t>(value))
                                              : add(static_cast<double>(value));
  }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& text) override { return add(std::move(text)); }
  bool binary(binary_t& /*bytes*/) override { return false; }

  bool start_array(std::size_t /*size*/) override { return add(JsonNode::List{}); }
  bool start_object(std::size_t /*size*/) override { return add(JsonNode::Object{}); }
  bool key(std::string& key) override {
    key_ = std::move(key);
    return true;
  }
  bool end_array() override {
    open_.pop_back();
    return true;
  }
  bool end_object() override {
    auto& members = open_.back()->children;
    std::ranges::sort(members, {}, key_of);
    const auto repeat = std::ranges::adjacent_find(members, {}, key_of);
    if (repeat != members.end()) fail_in_file(root_, keys_to(**repeat) + " is given twice");
    return end_array();
  }

  bool parse_error(std::size_t /*at*/, const std::string& /*token*/, const Json::exception& error) override {
    // Its message starts with a code, and ends with all the text that it last read.
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);
    fail_in_file(root_, "its JSON is not valid: " + shown(cause.substr(0, cause.find("; last read"))));
  }

 private:
  bool add(JsonNode::Value value) {
    JsonNode* node = &root_;
    if (!open_.empty()) {
      JsonNode& parent = *open_.back();
      node = parent.children.emplace_back(std::make_unique<JsonNode>()).get();
      node->parent = &parent;
      node->key = parent.is<JsonNode::List>() ? std::to_string(parent.children.size() - 1) : key_;
    }
    node->value = std::move(value);
    if (node->is<JsonNode::List>() || node->is<JsonNode::Object>()) open_.push_back(node);
    constexpr std::size_t kMaxDepth = 32;
    if (open_.size() > kMaxDepth) {
      fail_in_file(root_, "its JSON is nested more than " + std::to_string(kMaxDepth) + " levels deep");
    }
    return true;
  }

  JsonNode& root_;
  std::vector<JsonNode*> open_;
  std::string key_;
};

std::string read_file(const std::filesystem::path& path) {
  const std::string failure = "cannot read '" + backreel::printable(path.string()) + "'";
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path, error);
  if (error) throw std::system_error(error, failure);
  // Twice the largest tokenizers that are published.
  if (size > std::uintmax_t{64} << 20U) throw std::runtime_error(failure + ": it is over 64 MiB");
  std::string text(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text))) {
    throw std::system_error(errno, std::generic_category(), failure);
  }
  return text;
}

void find_unread(const JsonNode& node, std::vector<const JsonNode*>& unread) {
  if (node.use == Use::none) {
    unread.push_back(&node);
  } else if (node.use == Use::read) {
    for (const auto& child : node.children) find_unread(*child, unread);
  }
}

}  // namespace

Setting::Setting(const JsonNode& node, std::string missing_keys)
    : node_(&node), missing_keys_(std::move(missing_keys)) {
  if (node.use == Use::none) node.use = Use::read;
}

Setting Setting::operator[](std::string_view key) const {
  if (is_set()) {
    if (!node_->is<JsonNode::Object>()) refuse("it must be an object");
    const auto member = std::ranges::lower_bound(node_->children, key, {}, key_of);
    if (member != node_->children.end() && (*member)->key == key) return Setting(**member);
  }
  const bool is_first = node_->parent == nullptr && missing_keys_.empty();
  return Setting(*node_, missing_keys_ + (is_first ? "" : ".") + std::string(key));
}

bool Setting::is_set() const { return missing_keys_.empty() && !node_->is<std::nullptr_t>(); }
bool Setting::is_list() const { return is_set() && node_->is<JsonNode::List>(); }
const std::string& Setting::key() const { return node_->key; }

bool Setting::boolean() const {
  if (!node_->is<bool>()) refuse("it must be true or false");
  return std::get<bool>(node_->value);
}

std::int64_t Setting::integer(std::int64_t least, std::int64_t most) const {
  const auto* whole = std::get_if<std::int64_t>(&node_->value);
  if (whole == nullptr || *whole < least || *whole > most) {
    refuse("it must be a whole number from " + std::to_string(least) + " to " + std::to_string(most));
  }
  return *whole;
}

double Setting::number() const {
  if (const auto* whole = std::get_if<std::int64_t>(&node_->value)) return static_cast<double>(*whole);
  if (!node_->is<double>()) refuse("it must be a number");
  return std::get<double>(node_->value);
}

const std::string& Setting::string() const {
  if (!node_->is<std::string>()) refuse("it must be a string");
  return std::get<std::string>(node_->value);
}

std::vector<Setting> Setting::items() const {
  if (is_set() && !is_list()) refuse("it must be a list");
  return children();
}

std::vector<Setting> Setting::members() const {
  if (is_set() && !node_->is<JsonNode::Object>()) refuse("it must be an object");
  return children();
}

std::vector<Setting> Setting::children() const {
  if (!is_set()) return {};
  std::vector<Setting> all;
  all.reserve(node_->children.size());
  for (const auto& child : node_->children) all.push_back(Setting(*child));
  return all;
}

void Setting::require(std::string_view json) const {
  if (!is_set()) return;
  JsonNode wanted;
  TreeBuilder builder(wanted);
  Json::sax_parse(json, &builder);
  const auto is_number = [](const JsonNode& node) { return node.is<std::int64_t>() || node.is<double>(); };
  const bool is_same = is_number(wanted) && is_number(*node_) ? number() == Setting(wanted).number()
                                                              : written(wanted) == written(*node_);
  if (!is_same) refuse("only " + std::string(json) + " is implemented");
}

void Setting::ignore() const {
  if (is_set()) node_->use = Use::ignored;
}

void Setting::fail(const std::string& problem) const {
  fail_in_file(*node_, keys_to(*node_) + missing_keys_ + " " + problem);
}

void Setting::refuse(const std::string& reason) const {
  fail("is " + (missing_keys_.empty() ? written(*node_) : "missing") + ", but " + reason);
}

JsonFile::JsonFile(const std::filesystem::path& path) {
  const auto root = std::make_shared<JsonNode>();
  root->key = path.string();
  root->use = Use::read;
  const std::string text = read_file(path);
  // The parser would take it for the end.
  if (text.find('\0') != std::string::npos) {
    fail_in_file(*root, "it holds a NUL byte, so it is not JSON in UTF-8");
  }
  TreeBuilder builder(*root);
  Json::sax_parse(text, &builder);
  if (!root->is<JsonNode::Object>()) fail_in_file(*root, "it holds " + written(*root) + ", not an object");
  root_ = root;
}

void JsonFile::check_all_read() const {
  std::vector<const JsonNode*> unread;
  find_unread(*root_, unread);
  if (unread.empty()) return;
  constexpr std::size_t kMaxNamed = 20;
  std::string names = keys_to(*unread[0]);
  for (std::size_t i = 1; i < std::min(unread.size(), kMaxNamed); ++i) names += ", " + keys_to(*unread[i]);
  if (unread.size() > kMaxNamed) names += " and " + std::to_string(unread.size() - kMaxNamed) + " more";
  fail_in_file(*root_, names + (unread.size() == 1 ? " is" : " are") + " not implemented");
}

}  // namespace published
