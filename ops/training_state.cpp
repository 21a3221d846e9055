#include <backreel/creation.h>
#include <backreel/training_state.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "files/safetensors_reader.h"
#include "files/safetensors_writer.h"
#include "generator.h"
#include "parameters.h"
#include "tensor_impl.h"

// Every later release must open what this writes. The manual describes the layout.
namespace backreel {
namespace {

using namespace detail;

constexpr std::string_view kVersion = "1";
constexpr const char* kOwnPrefix = "backreel/";
constexpr const char* kVersionKey = "backreel/version";
constexpr const char* kStepKey = "backreel/step";
constexpr const char* kGeneratorKey = "backreel/generator";
constexpr const char* kOptimizerPrefix = "backreel/optimizer/";
constexpr const char* kExtraPrefix = "backreel/extra/";

void check_names(const FileChecks& check, const TensorMap& parameters) {
  for (const auto& [name, parameter] : parameters) {
    if (!parameter.defined()) check.fail("parameter ", quote(name), " is undefined");
    if (name.starts_with(kOwnPrefix)) {
      check.fail("the name ", quote(name), " starts as a checkpoint's own do");
    }
  }
}

// A state's tensors by their names in the file. Its numbers are copied into small CPU tensors.
class Contents {
 public:
  Contents(const FileChecks& check, const TrainingState& state) : in_place(state.parameters) {
    check_names(check, state.parameters);
    const GeneratorState generator = generator_state();
    numbers[kStepKey] = tensor({state.step}, Shape{});
    numbers[kGeneratorKey] =
        tensor({static_cast<int64_t>(generator.seed), static_cast<int64_t>(generator.draw)});
    // A tensor that has several names goes by the first.
    for (const auto& [name, parameter] : state.parameters) names_.emplace(&TensorImpl::of(parameter), name);
    for (size_t i = 0; i < state.optimizers.size(); ++i) {
      check.that(state.optimizers[i] != nullptr, "optimizer ", i, " is null");
      add_optimizer(check, i, Parameters::of(*state.optimizers[i]));
    }
  }

  // Throws unless `numbers` can be restored.
  void check_numbers(const FileChecks& check) const {
    for (const Owner& owner : owners_) {
      const auto lr = numbers.at(owner.prefix + "lr").item<double>();
      const auto steps = numbers.at(owner.prefix + "steps").item<int64_t>();
      if (!std::isfinite(lr) || lr < 0 || steps < 0) {
        check.fail("it is damaged: ", quote(owner.prefix), " has the rate ", lr, " after ", steps, " steps");
      }
    }
  }

  void restore_numbers(TrainingState& state) const {
    for (const Owner& owner : owners_) {
      owner.parameters->set_lr(numbers.at(owner.prefix + "lr").item<double>());
      owner.entry->steps.copy_(numbers.at(owner.prefix + "steps"));
    }
    const auto* generator = numbers.at(kGeneratorKey).data<int64_t>();
    set_generator_state({static_cast<uint64_t>(generator[0]), static_cast<uint64_t>(generator[1])});
    state.step = numbers.at(kStepKey).item<int64_t>();
  }

  TensorMap all() const {
    TensorMap result = in_place;
    result.insert(numbers.begin(), numbers.end());
    return result;
  }

  TensorMap in_place, numbers;

 private:
  struct Owner {
    std::string prefix;
    Parameters* parameters;
    Parameters::Entry* entry;
  };

  // State goes under its parameter's name, so the order of parameters and of optimizers may change.
  void add_optimizer(const FileChecks& check, size_t position, Parameters& parameters) {
    for (Parameters::Entry& entry : parameters.entries()) {
      const auto name = names_.find(&TensorImpl::of(entry.value));
      check.that(name != names_.end(), "optimizer ", position, " has a parameter, ", about(entry.value),
                 ", that is not among the named ones");
      const std::string prefix = kOptimizerPrefix + name->second + "/";
      if (numbers.contains(prefix + "lr")) {
        check.fail("parameter ", quote(name->second), " has two optimizers");
      }
      numbers[prefix + "lr"] = tensor({parameters.lr()}, Shape{});
      numbers[prefix + "steps"] = entry.steps.to(Device::cpu()).clone();
      if (entry.master.defined()) in_place[prefix + "master"] = entry.master;
      for (size_t i = 0; i < entry.averages.size(); ++i) {
        in_place[prefix + parameters.average_names()[i]] = entry.averages[i];
      }
      owners_.push_back({prefix, &parameters, &entry});
    }
  }

  std::unordered_map<const TensorImpl*, std::string> names_;
  std::vector<Owner> owners_;
};

// Whether it is a checkpoint at all.
bool check_version(const FileChecks& check, const SafetensorsReader& file) {
  const auto version = file.metadata().find(kVersionKey);
  if (version == file.metadata().end()) return false;
  check.that(version->second == kVersion, "it is a checkpoint of format version ", quote(version->second),
             ", but this release reads up to version ", kVersion, ". Use a newer release of backreel");
  return true;
}

// Names the first few of one kind of difference.
std::string summary(const char* kind, const std::vector<std::string>& items) {
  constexpr size_t kMostNamed = 8;
  std::string text;
  for (size_t i = 0; i < std::min(items.size(), kMostNamed); ++i) {
    text += (i == 0 ? message("; ", kind, ": ") : ", ") + items[i];
  }
  return items.size() > kMostNamed ? message(text, " and ", items.size() - kMostNamed, " more") : text;
}

// Tensors of the file whose names start with `ignored_prefix` are not extra.
void check_match(const FileChecks& check, const SafetensorsReader& file, const TensorMap& wanted,
                 const char* ignored_prefix) {
  std::vector<std::string> missing;
  std::vector<std::string> extra;
  std::vector<std::string> different;
  // The user's own names come first, since the state that belongs to them differs only because they do.
  for (const bool is_own : {false, true}) {
    for (const auto& [name, tensor] : wanted) {
      if (name.starts_with(kOwnPrefix) != is_own) continue;
      const auto found = file.tensors().find(name);
      if (found == file.tensors().end()) {
        missing.push_back(quote(name));
      } else if (const StoredTensor& stored = found->second;
                 stored.dtype != tensor.dtype() || !std::ranges::equal(stored.shape, tensor.shape())) {
        different.push_back(message(quote(name), " (", describe(stored), " in the file, ", tensor.dtype(),
                                    tensor.shape(), " here)"));
      }
    }
    for (const auto& [name, stored] : file.tensors()) {
      const bool is_extra = !wanted.contains(name) && !name.starts_with(ignored_prefix);
      if (is_extra && name.starts_with(kOwnPrefix) == is_own) extra.push_back(quote(name));
    }
  }
  const std::string differences = summary("missing from the file", missing) +
                                  summary("extra in the file", extra) +
                                  summary("of another shape or dtype", different);
  check.that(differences.empty(), "it does not fit, so nothing was loaded", differences);
}

// Holding all the new values at once could take more memory than there is. So a first pass proves that the
// disk gives them, and a second puts them in place.
void overwrite(const FileChecks& check, const SafetensorsReader& file, const TensorMap& destinations) {
  for (const auto& [name, tensor] : destinations) {
    if (repeats_elements(tensor) || !tensor.is_leaf()) {
      check.fail("parameter ", quote(name),
                 " is expanded or the result of an op, so it cannot be written to");
    }
    file.check_readable(name);
  }
  // A tensor that has several names is read once, under the first.
  TensorMap distinct;
  std::unordered_set<const TensorImpl*> seen;
  for (const auto& [name, tensor] : destinations) {
    if (seen.insert(&TensorImpl::of(tensor)).second) distinct[name] = tensor;
    mark_written(tensor);
  }
  file.read_into(distinct);
}

}  // namespace

void save_checkpoint(const std::filesystem::path& path, const TrainingState& state) {
  const FileCall call("save_checkpoint");
  const FileChecks check = call.checks_for(path);
  TensorMap tensors = Contents(check, state).all();
  for (const auto& [name, extra] : state.extras) tensors[kExtraPrefix + name] = extra;
  Metadata metadata = state.metadata;
  check.that(metadata.emplace(kVersionKey, kVersion).second, "the metadata's name ", kVersionKey,
             " is a checkpoint's own");
  write_safetensors(check, tensors, metadata);
}

void load_checkpoint(const std::filesystem::path& path, TrainingState& state) {
  const FileCall call("load_checkpoint");
  const FileChecks check = call.checks_for(path);
  const SafetensorsReader file(check);
  check.that(check_version(check, file),
             "it has no format version, so it is not a checkpoint. load_parameters takes plain weights");
  const Contents contents(check, state);
  check_match(check, file, contents.all(), kExtraPrefix);
  file.read_into(contents.numbers);
  contents.check_numbers(check);
  TensorMap extras;
  for (const auto& [name, stored] : file.tensors()) {
    if (!name.starts_with(kExtraPrefix)) continue;
    extras[name.substr(std::string_view(kExtraPrefix).size())] = file.load(name, Device::cpu());
  }
  Metadata metadata = file.metadata();
  metadata.erase(kVersionKey);

  overwrite(check, file, contents.in_place);
  contents.restore_numbers(state);
  for (auto& [name, parameter] : state.parameters) parameter.clear_grad();
  state.extras = std::move(extras);
  state.metadata = std::move(metadata);
}

void load_parameters(const std::filesystem::path& path, const TensorMap& parameters) {
  const FileCall call("load_parameters");
  const FileChecks check = call.checks_for(path);
  const SafetensorsReader file(check);
  check_version(check, file);
  check_names(check, parameters);
  check_match(check, file, parameters, kOwnPrefix);
  overwrite(check, file, parameters);
}

}  // namespace backreel
