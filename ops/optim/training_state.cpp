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
#include "ops/optim/optimizer_state.h"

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
    if (name.starts_with(kReservedPrefix)) {
      check.fail("the name ", quote(name), " starts as a checkpoint's own do");
    }
  }
}

// The shortest form that round-trips.
std::string shortest_decimal(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

bool is_changed(const ResumeOptions& options, const std::string& name) {
  return std::ranges::find(options.changed_options, name) != options.changed_options.end();
}

// A state's tensors by their names in the file. Its scalars are copied into small CPU tensors.
class CheckpointContents {
 public:
  CheckpointContents(const FileChecks& check, const TrainingState& state) : in_place(state.parameters) {
    check_names(check, state.parameters);
    const GeneratorState generator = generator_state();
    scalars[kStepKey] = tensor({state.step}, Shape{});
    scalars[kGeneratorKey] =
        tensor({static_cast<int64_t>(generator.seed), static_cast<int64_t>(generator.draw)});
    // A tensor that has several names goes by the first.
    for (const auto& [name, parameter] : state.parameters) names_.emplace(&TensorImpl::of(parameter), name);
    for (size_t i = 0; i < state.optimizers.size(); ++i) {
      check.that(state.optimizers[i] != nullptr, "optimizer ", i, " is null");
      add_optimizer(check, i, OptimizerState::of(*state.optimizers[i]));
    }
  }

  // Reads those that the file has. Version 1 stores only the learning rate, so other options may be absent.
  void read_scalars(const SafetensorsReader& file) {
    TensorMap found = scalars;
    std::erase_if(found, [&](const auto& number) {
      const auto stored = file.tensors().find(number.first);
      return stored == file.tensors().end() || !fits(stored->second, number.second);
    });
    file.verify(found);
    file.read_into(found);
    for (const Owner& owner : owners_) {
      for (const auto& [option, value] : owner.group().options) {
        if (!file.tensors().contains(owner.prefix + option)) scalars.erase(owner.prefix + option);
      }
    }
  }

  void check_options(const FileChecks& check, const ResumeOptions& options) const {
    std::set<std::string> named;
    std::string differences;
    for (const Owner& owner : owners_) {
      for (const auto& [option, value] : owner.group().options) {
        const auto found = scalars.find(owner.prefix + option);
        const double stored = found != scalars.end() ? found->second.item<double>() : value;
        if (stored == value || is_changed(options, option) || !named.insert(option).second) continue;
        differences += message("; ", option, " of ", quote(owner.name), " is ", shortest_decimal(stored),
                               " in the file and ", shortest_decimal(value), " here");
      }
    }
    check.that(differences.empty(), "its optimizer had other options, so nothing was loaded", differences,
               ". Use the file's, or ask for the change by naming them in changed_options");
  }

  // SGD has a velocity only with momentum, so a change of that may add or drop one.
  std::set<std::string> optional_names(const ResumeOptions& options) const {
    std::set<std::string> names;
    for (const Owner& owner : owners_) {
      if (owner.group().options.contains("momentum") && is_changed(options, "momentum")) {
        names.insert(owner.prefix + "velocity");
      }
    }
    return names;
  }

  // Throws unless `scalars` can be restored.
  void check_scalars(const FileChecks& check) const {
    for (const Owner& owner : owners_) {
      const double lr = stored_lr(owner);
      const auto steps = scalars.at(owner.prefix + "steps").item<int64_t>();
      if (!std::isfinite(lr) || lr < 0 || steps < 0) {
        check.fail("it is damaged: ", quote(owner.prefix), " has the rate ", lr, " after ", steps, " steps");
      }
    }
  }

  // The file has a rate for each parameter, but a group can take only one. A group's owners are adjacent.
  void check_one_lr_per_group(const FileChecks& check) const {
    for (size_t i = 1; i < owners_.size(); ++i) {
      const Owner& first = owners_[i - 1];
      const Owner& second = owners_[i];
      if (&first.group() != &second.group() || stored_lr(first) == stored_lr(second)) continue;
      check.fail(quote(first.name), " and ", quote(second.name),
                 " are in one group here, but have the rates ", shortest_decimal(stored_lr(first)), " and ",
                 shortest_decimal(stored_lr(second)),
                 " in the file, so nothing was loaded. Group them as before, or name lr in changed_options");
    }
  }

  void restore_scalars(TrainingState& state, const ResumeOptions& options) const {
    for (const Owner& owner : owners_) {
      if (!is_changed(options, "lr")) owner.optimizer->set_lr(owner.entry->group, stored_lr(owner));
      copy_into(owner.entry->steps, scalars.at(owner.prefix + "steps"));
    }
    const auto* generator = scalars.at(kGeneratorKey).data<int64_t>();
    set_generator_state({static_cast<uint64_t>(generator[0]), static_cast<uint64_t>(generator[1])});
    state.step = scalars.at(kStepKey).item<int64_t>();
  }

  TensorMap all() const {
    TensorMap result = in_place;
    result.insert(scalars.begin(), scalars.end());
    return result;
  }

  TensorMap in_place, scalars;

 private:
  // A parameter that owns optimizer state.
  struct Owner {
    std::string name, prefix;
    OptimizerState* optimizer;
    OptimizerState::Entry* entry;

    const OptimizerState::Group& group() const { return optimizer->group(entry->group); }
  };

  double stored_lr(const Owner& owner) const { return scalars.at(owner.prefix + "lr").item<double>(); }

  // State goes under its parameter's name, so parameters, groups and optimizers may change order.
  void add_optimizer(const FileChecks& check, size_t position, OptimizerState& optimizer) {
    for (OptimizerState::Entry& entry : optimizer.entries()) {
      const auto name = names_.find(&TensorImpl::of(entry.value));
      check.that(name != names_.end(), "optimizer ", position, " has a parameter, ", about(entry.value),
                 ", that is not among the named ones");
      const std::string prefix = kOptimizerPrefix + name->second + "/";
      if (scalars.contains(prefix + "lr")) {
        check.fail("parameter ", quote(name->second), " has two optimizers");
      }
      const OptimizerState::Group& group = optimizer.group(entry.group);
      scalars[prefix + "lr"] = tensor({group.lr}, Shape{});
      for (const auto& [option, value] : group.options) {
        scalars[prefix + option] = tensor({value}, Shape{});
      }
      scalars[prefix + "steps"] = copy_of(entry.steps, i64, Device::cpu());
      if (entry.master.defined()) in_place[prefix + "master"] = entry.master;
      for (size_t i = 0; i < entry.averages.size(); ++i) {
        in_place[prefix + group.average_names[i]] = entry.averages[i];
      }
      owners_.push_back({name->second, prefix, &optimizer, &entry});
    }
  }

  std::unordered_map<const TensorImpl*, std::string> names_;
  std::vector<Owner> owners_;
};

// Returns whether the file is a checkpoint at all.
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
  TensorMap tensors = CheckpointContents(check, state).all();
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
  CheckpointContents contents(check, state);
  contents.read_scalars(file);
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
  check_fit(check, file, wanted, may_be_extra);
  contents.check_scalars(check);
  if (!is_changed(options, "lr")) contents.check_one_lr_per_group(check);
  TensorMap extras;
  for (const auto& [name, stored] : file.tensors()) {
    if (!name.starts_with(kExtraPrefix)) continue;
    extras[name.substr(std::string_view(kExtraPrefix).size())] = file.load(name, Device::cpu());
  }
  Metadata metadata = file.metadata();
  metadata.erase(kVersionKey);

  load_in_place(check, file, contents.in_place);
  for (const Tensor& velocity : restarted) fill(velocity, 0);
  contents.restore_scalars(state, options);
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
  const auto may_be_extra = [](const std::string& /*name*/) { return true; };
  check_fit(check, file, parameters, may_be_extra, /*converts_floats=*/true);
  std::vector<std::string> unused;
  for (const auto& [name, stored] : file.tensors()) {
    if (!parameters.contains(name) && !name.starts_with(kReservedPrefix)) unused.push_back(name);
  }
  load_in_place(check, file, parameters);
  return unused;
}

}  // namespace backreel
