// The optimizers, and checkpoints of them.
#include "python/src/keywords.h"

namespace backreel::python {
namespace {

template <class Derived, class Hyperparameters>
void define_optimizer(nb::module_& module, const char* name, const char* doc) {
  using Group = ParameterGroup<Hyperparameters>;
  nb::class_<Derived, Optimizer> type(module, name, doc);
  nb::class_<Group> group(type, "ParameterGroup", "Some of the parameters, with options of their own.");
  const auto make_group = +[](Group* self, const Tensors& parameters, const Hyperparameters& options) {
    new (self) Group{parameters, options};
  };
  define(group, "__init__", make_group, "parameters"_a);
  const auto make = +[](Derived* self, const Tensors& parameters, const Hyperparameters& options) {
    new (self) Derived(parameters, options);
  };
  define(type, "__init__", make, "parameters"_a);
  define(
      type, "__init__", +[](Derived* self, const std::vector<Group>& groups) { new (self) Derived(groups); },
      "groups"_a);
}

using Optimizers = const std::vector<Optimizer*>&;
using Path = const std::filesystem::path&;

// Python's TrainingState is a dataclass, since a C++ map would be copied at each access and lose what is
// added.
void define_checkpoints(nb::module_& module) {
  const auto save = +[](Path path, const TensorMap& parameters, Optimizers optimizers, int64_t step,
                        const TensorMap& extras, const Metadata& metadata) {
    save_checkpoint(path, {parameters, optimizers, step, extras, metadata});
  };
  nb::module_ checkpoints = module.def_submodule("_checkpoints");
  define(checkpoints, "save", save);
  const auto load =
      +[](Path path, const TensorMap& parameters, Optimizers optimizers, const ResumeOptions& options) {
        TrainingState state{parameters, optimizers};
        load_checkpoint(path, state, options);
        return std::pair{state.step, std::pair{state.extras, state.metadata}};
      };
  define(checkpoints, "load", load, "path"_a, "parameters"_a, "optimizers"_a);
  define(module, "load_parameters", &load_parameters, "path"_a, "parameters"_a,
         "Loads the parameters in place from any safetensors file, and returns its unused names.");
}

}  // namespace

void define_training(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Optimizer>(module, "Optimizer")
      .def("step", &Optimizer::step, unlocked)
      .def("clip_and_step", &Optimizer::clip_and_step, "max_norm"_a, unlocked)
      .def("zero_grad", &Optimizer::zero_grad, unlocked)
      .def("lr", &Optimizer::lr)
      .def("set_lr", &Optimizer::set_lr, "lr"_a)
      .def("group_count", &Optimizer::group_count)
      .def("group_lr", &Optimizer::group_lr, "group"_a)
      .def("set_group_lr", &Optimizer::set_group_lr, "group"_a, "lr"_a);
  define_optimizer<SGD, SGDOptions>(module, "SGD", "Gradient descent, with momentum.");
  define_optimizer<AdamW, AdamWOptions>(module, "AdamW", "Adam with decoupled weight decay.");
  define(module, "clip_grad_norm", &clip_grad_norm, "parameters"_a, "max_norm"_a);
  define_checkpoints(module);
}

}  // namespace backreel::python
