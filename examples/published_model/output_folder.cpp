#include "output_folder.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "budget.h"
#include "examples/train_language_model/output_file.h"
#include "examples/train_language_model/text.h"

namespace published {
namespace {

namespace fs = std::filesystem;

// Not named *.safetensors, which programs would take for weights.
constexpr const char* kCheckpoint = "finetune.checkpoint";
constexpr const char* kWeights = "model.safetensors";
constexpr std::array kSmallFiles{
    "config.json",     "generation_config.json",  "tokenizer.json",    "tokenizer_config.json",
    "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt",      "chat_template.jinja",     "chat_template.json"};

std::string contents_of(const fs::path& file) { return fs::file_size(file) == 0 ? "" : lm::read_text(file); }

// Left as it was, the config would have transformers round the new weights as it loads them.
std::string in_float32(const std::string& config_text) {
  auto config = nlohmann::ordered_json::parse(config_text);
  for (const char* key : {"torch_dtype", "dtype"}) {
    if (config.contains(key)) config[key] = "float32";
  }
  return config.dump(2) + '\n';
}

fs::path made(const fs::path& folder, const fs::path& model) {
  std::error_code error;
  if (fs::equivalent(folder, model, error)) {
    throw std::runtime_error("--out is the model's own folder, whose files would be lost. Name another");
  }
  fs::create_directories(folder, error);
  if (error) throw std::system_error(error, "cannot make the folder '" + folder.string() + "'");
  return folder;
}

}  // namespace

OutputFolder::OutputFolder(const fs::path& path, const fs::path& model, br::Metadata fingerprint)
    : path_(made(path, model)), lock_(checkpoint()), fingerprint_(std::move(fingerprint)) {
  for (const char* name : kSmallFiles) {
    if (fs::exists(model / name)) small_files_[name] = contents_of(model / name);
  }
  small_files_["config.json"] = in_float32(small_files_["config.json"]);
  fingerprint_["config"] = std::to_string(lm::hash_of(small_files_["config.json"]));
  require_only_own_files();
}

fs::path OutputFolder::checkpoint() const { return path_ / kCheckpoint; }
bool OutputFolder::has_checkpoint() const { return fs::exists(checkpoint()); }
bool OutputFolder::has_model() const { return fs::exists(path_ / kWeights); }

void OutputFolder::require_same_run(const fs::path& file) const {
  br::Metadata stored = br::SafetensorsFile(file).metadata();
  std::string differences;
  for (const auto& [key, value] : fingerprint_) {
    if (!stored.contains(key)) {
      throw std::runtime_error("'" + file.string() + "' is of another model. Name another --out");
    }
    if (stored[key] == value) continue;
    differences += differences.empty() ? "" : ", ";
    differences += key.starts_with("--") ? key + " " + stored[key] : "another " + key;
  }
  if (differences.empty()) return;
  throw std::runtime_error("'" + path_.string() + "' holds a run with " + differences +
                           ". Repeat its command to resume it, or name another --out");
}

// Other files, such as the text or a log, may stay.
void OutputFolder::require_only_own_files() const {
  if (has_checkpoint()) require_same_run(checkpoint());
  if (has_model()) require_same_run(path_ / kWeights);
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    const std::string name = entry.path().filename();
    const bool is_of_a_model = name == kCheckpoint || name.ends_with(".safetensors") ||
                               name.ends_with(".index.json") || name == "pytorch_model.bin" ||
                               name == "adapter_config.json" || std::ranges::count(kSmallFiles, name) > 0;
    const bool is_own = entry.is_regular_file() &&
                        (name == kCheckpoint || name == kWeights ||
                         (small_files_.contains(name) && small_files_.at(name) == contents_of(entry.path())));
    if (is_of_a_model && !is_own) {
      throw std::runtime_error("'" + entry.path().string() +
                               "' is of another model. Move it, or name another --out");
    }
  }
}

void OutputFolder::require_room(double checkpoint_bytes, double model_bytes) const {
  const double needed = (has_checkpoint() ? 0 : checkpoint_bytes) + std::max(checkpoint_bytes, model_bytes);
  const auto available = static_cast<double>(fs::space(path_).available);
  if (needed <= available) return;
  throw std::runtime_error("too little disk: '" + path_.string() + "' needs " + gigabytes(needed) +
                           ", but has " + gigabytes(available));
}

void OutputFolder::save_checkpoint(br::TrainingState& state) const {
  state.metadata = fingerprint_;
  br::save_checkpoint(checkpoint(), state);
}

void OutputFolder::add_small_files() const {
  const fs::path partial = path_ / ".backreel-finetune.partial";
  for (const auto& [name, contents] : small_files_) {
    if (fs::exists(path_ / name)) continue;
    lm::write_file(partial, contents);
    fs::rename(partial, path_ / name);
  }
}

void OutputFolder::save_model(const br::TensorMap& weights) const {
  require_only_own_files();
  add_small_files();
  br::save_safetensors(path_ / kWeights, weights, {.metadata = fingerprint_});
}

void OutputFolder::remove_checkpoint() const { fs::remove(checkpoint()); }

}  // namespace published
