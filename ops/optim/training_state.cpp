#include <backreel/creation.h>
#include <backreel/training_state.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <set>
#include <unordered_map>

#include "core/files/safetensors_writer.h"
#include "core/tensor/copy.h"
#include "core/tensor/generator.h"
#include "core/tensor/tensor_impl.h"
#include "ops/optim/load_in_place.h"
#include "ops/optim/parameters.h"

// Every later release must open what this writes. The manual describes the layout.
namespace backreel {
namespace {

using namespace detail;

constexpr const char* kVersion = kChecksummedVersion;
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

// The shortest that tell it from every other number.
std::string digits_of(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

bool is_changed(const ResumeOptions& options, const std::string& name) {
  return std::ranges::find(options.changed_options, name) != options.changed_options.end();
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

  // Those that the file has. Version 1 has no options but the rate, so the others are not asked of it.
  void read_numbers(const SafetensorsReader& file) {
    TensorMap found = numbers;
    std::erase_if(found, [&](const auto& number) {
      const auto stored = file.tensors().find(number.first);
      return stored == file.tensors().end() || !fits(stored->second, number.second);
    });
    file.verify(found);
    file.read_into(found);
    for (const Owner& owner : owners_) {
      for (const auto& [option, value] : owner.parameters->options()) {
        if (!file.tensors().contains(owner.prefix + option)) numbers.erase(owner.prefix + option);
      }
    }
  }

  void check_options(const FileChecks& check, const ResumeOptions& options) const {
    std::set<std::string> named;
    std::string differences;
    for (const Owner& owner : owners_) {
      for (const auto& [option, value] : owner.parameters->options()) {
        const auto found = numbers.find(owner.prefix + option);
        const double stored = found != numbers.end() ? found->second.item<double>() : value;
        if (stored == value || is_changed(options, option) || !named.insert(option).second) continue;
        differences += message("; ", option, " of ", quote(owner.name), " is ", digits_of(stored),
                               " in the file and ", digits_of(value), " here");
      }
    }
    check.that(differences.empty(), "its optimizer had other options, so nothing was loaded", differences,
               ". Use the file's, or ask for the change by naming them in changed_options");
  }

  // SGD has a velocity only with momentum, so a change of that may add or drop one.
  std::set<std::string> optional_names(const ResumeOptions& options) const {
    std::set<std::string> names;
    for (const Owner& owner : owners_) {
      if (owner.parameters->options().contains("momentum") && is_changed(options, "momentum")) {
        names.insert(owner.prefix + "velocity");
      }
    }
    return names;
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

  void restore_numbers(TrainingState& state, const ResumeOptions& options) const {
    for (const Owner& owner : owners_) {
      if (!is_changed(options, "lr")) {
        owner.parameters->set_lr(numbers.at(owner.prefix + "lr").item<double>());
      }
      copy_into(owner.entry->steps, numbers.at(owner.prefix + "steps"));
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
    std::string name, prefix;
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
      for (const auto& [option, value] : parameters.options()) {
        numbers[prefix + option] = tensor({value}, Shape{});
      }
      numbers[prefix + "steps"] = copy_of(entry.steps, i64, Device::cpu());
      if (entry.master.defined()) in_place[prefix + "master"] = entry.master;
      for (size_t i = 0; i < entry.averages.size(); ++i) {
        in_place[prefix + parameters.average_names()[i]] = entry.averages[i];
      }
      owners_.push_back({name->second, prefix, &parameters, &entry});
    }
  }

  std::unordered_map<const TensorImpl*, std::string> names_;
  std::vector<Owner> owners_;
};

// Whether it is a checkpoint at all.
bool check_version(const FileChecks& check, const SafetensorsReader& file) {
  const auto version = file.metadata().find(kVersionKey);
  if (version == file.metadata().end()) return false;
  check.that(version->second == "1" || version->second == kVersion, "it is a checkpoint of format version ",
             quote(version->second), ", but this release reads up to version ", kVersion,
             ". Use a newer release of backreel");
  return true;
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

void load_checkpoint(const std::filesystem::path& path, TrainingState& state, const ResumeOptions& options) {
  const FileCall call("load_checkpoint");
  const FileChecks check = call.checks_for(path);
  const SafetensorsReader file(check);
  check.that(check_version(check, file),
             "it has no format version, so it is not a checkpoint. load_parameters takes plain weights");
  Contents contents(check, state);
  contents.read_numbers(file);
  contents.check_options(check, options);
  const std::set<std::string> optional = contents.optional_names(options);
  TensorMap wanted = contents.all();
  Tensors restarted;
  for (const std::string& name : optional) {
    if (wanted.contains(name) && !file.tensors().contains(name)) {
      restarted.push_back(wanted.extract(name).mapped());
    }
  }
  const auto may_be_extra = [&](const std::string& name) {
    return name.starts_with(kExtraPrefix) || optional.contains(name);
  };
  check_fit(check, file, wanted, {.may_be_extra = may_be_extra});
  contents.check_numbers(check);
  TensorMap extras;
  for (const auto& [name, stored] : file.tensors()) {
    if (!name.starts_with(kExtraPrefix)) continue;
    extras[name.substr(std::string_view(kExtraPrefix).size())] = file.load(name, Device::cpu());
  }
  Metadata metadata = file.metadata();
  metadata.erase(kVersionKey);

  load_in_place(check, file, contents.in_place);
  for (const Tensor& velocity : restarted) fill(velocity, 0);
  contents.restore_numbers(state, options);
  for (auto& [name, parameter] : state.parameters) {
    if (parameter.is_leaf()) parameter.clear_grad();
  }
  state.extras = std::move(extras);
  state.metadata = std::move(metadata);
}

std::vector<std::string> load_parameters(const std::filesystem::path& path, const TensorMap& parameters) {
  const FileCall call("load_parameters");
  const FileChecks check = call.checks_for(path);
  const SafetensorsReader file(check);
  check_version(check, file);
  check_names(check, parameters);
  check_fit(check, file, parameters,
            {.may_be_extra = [](const std::string& /*name*/) { return true; }, .converts_floats = true});
  std::vector<std::string> unused;
  for (const auto& [name, stored] : file.tensors()) {
    if (!parameters.contains(name) && !name.starts_with(kOwnPrefix)) unused.push_back(name);
  }
  load_in_place(check, file, parameters);
  return unused;
}

}  // namespace backreel
