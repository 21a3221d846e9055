// The tape: NoGrad, ops of one's own, activation checkpointing and capture.
#include "python/src/keywords.h"

namespace backreel::python {
namespace {

// A `with` block for each NoGrad.
struct NoGradBlocks {
  NoGradBlocks() = default;
  NoGradBlocks(const NoGradBlocks&) = delete;
  NoGradBlocks& operator=(const NoGradBlocks&) = delete;

  std::vector<std::unique_ptr<NoGrad>> open;
};

// What a BackwardContext holds, since Python may keep this after the call.
struct ContextCopy {
  Tensors grads, saved;
  std::vector<bool> needs;
};

Tensors record_with_context(std::string_view name, const Tensors& inputs, const Tensors& outputs,
                            const Tensors& saved, std::shared_ptr<const nb::object> backward) {
  const auto rule = [backward = std::move(backward), input_count = inputs.size(),
                     output_count = outputs.size(),
                     saved_count = saved.size()](const BackwardContext& context) {
    ContextCopy copy;
    for (size_t i = 0; i < output_count; ++i) copy.grads.push_back(context.grad(i));
    for (size_t i = 0; i < saved_count; ++i) copy.saved.push_back(context.saved(i));
    for (size_t i = 0; i < input_count; ++i) copy.needs.push_back(context.needs(i));
    const nb::gil_scoped_acquire gil;
    return to_tensors((*backward)(std::move(copy)));
  };
  return call_without_gil([&] { return record(name, {inputs, outputs, saved, rule}); });
}

void define_record(nb::module_& module) {
  nb::class_<ContextCopy>(module, "BackwardContext", "What the general form of record hands to its backward.")
      .def(
          "grad", [](const ContextCopy& context, size_t output) { return context.grads.at(output); },
          "output"_a = 0, "An output's gradient, or None if none reached it.")
      .def(
          "saved", [](const ContextCopy& context, size_t index) { return context.saved.at(index); },
          "index"_a)
      .def(
          "needs", [](const ContextCopy& context, size_t input) -> bool { return context.needs.at(input); },
          "input"_a);
  const auto simple =
      +[](std::string_view name, const Tensors& inputs, In output, const MultiFunction& backward) {
        return record(name, inputs, output, [backward](In grad) { return backward({grad}); });
      };
  define(module, "record", simple, "name"_a, "inputs"_a, "output"_a, "backward"_a,
         "Returns `output` as a function of `inputs`. `backward` maps its gradient to one for each input.");
  using Arrays = const Given<Tensors>&;
  const auto general = [](std::string_view name, Arrays inputs, Arrays outputs, Arrays saved,
                          Callable backward) {
    return record_with_context(name, convert<Tensors>(inputs), convert<Tensors>(outputs),
                               convert<Tensors>(saved), shared_with_threads(std::move(backward)));
  };
  module.def("record", general, "name"_a, nb::kw_only(), "inputs"_a, "outputs"_a, "saved"_a = nb::tuple(),
             "backward"_a, "The same for several outputs, where `backward` takes a BackwardContext.");
}

template <void (*Write)(std::ostream&, In)>
std::string written(In result) {
  std::ostringstream text;
  Write(text, result);
  return text.str();
}

// A Python function with one result returns it alone.
std::variant<Tensor, Tensors> unwrapped(Tensors results) {
  if (results.size() == 1) return results[0];
  return results;
}

struct Captured {
  MultiFunction replay;
};

}  // namespace

void define_autograd(nb::module_& module) {
  nb::class_<NoGradBlocks>(module, "NoGrad", "In a `with` block, this thread records nothing.")
      .def(nb::init<>())
      .def("__enter__", [](NoGradBlocks& blocks) { blocks.open.push_back(std::make_unique<NoGrad>()); })
      .def("__exit__", [](NoGradBlocks& blocks, const nb::args&) {
        if (!blocks.open.empty()) blocks.open.pop_back();
      });
  module.def("is_grad_enabled", &is_grad_enabled);
  define_record(module);
  define(module, "format_tape", &written<print_tape>, "result"_a,
         "The records behind a result, oldest first.");
  define(module, "format_tape_graphviz", &written<write_tape_graphviz>, "result"_a);

  const auto recompute = +[](const MultiFunction& function, const Tensors& inputs) {
    return unwrapped(checkpoint(function, inputs));
  };
  define(module, "checkpoint", recompute, "function"_a, "inputs"_a,
         "Returns function(*inputs), and recomputes what its ops save in backward.");
  nb::class_<Captured>(module, "Captured", nb::dynamic_attr(), "A function that runs as one CUDA graph.")
      .def("__call__", [](const Captured& captured, const nb::args& inputs) {
        return unwrapped(call_without_gil(std::cref(captured.replay), to_tensors(inputs)));
      });
  // The result owns the function through its __dict__, where the garbage collector sees it: a model may hold
  // a capture of its own method.
  const auto capture_function = [](const Given<Device>& device, const Callable& function) {
    const MultiFunction borrowed = std::bind_front(call_with_gil, nb::handle(function));
    const nb::object captured = nb::cast(Captured{capture(convert<Device>(device), borrowed)});
    captured.attr("__wrapped__") = function;
    return nb::typed<nb::object, Captured>(captured);
  };
  module.def("capture", capture_function, "device"_a, "function"_a);
}

}  // namespace backreel::python
