#include "python/src/arguments.h"

#include <backreel/error.h>

namespace backreel::python {

nb::object enumerator_named(nb::handle type, const std::string& name) {
  const nb::object members = type.attr("__members__");
  if (nb::cast<bool>(members.attr("__contains__")(name))) return members[name.c_str()];
  const nb::str message = nb::str("{} must be one of {}, but is {!r}")
                              .format(type.attr("__name__"), nb::str(", ").attr("join")(members), name);
  throw nb::value_error(message.c_str());
}

std::shared_ptr<const nb::object> shared_with_threads(nb::object object) {
  return {new nb::object(std::move(object)), [](const nb::object* shared) {
            if (const nb::gil_scoped_acquire gil; gil) delete shared;
          }};
}

Tensors to_tensors(nb::handle array_or_sequence) {
  if (has_dlpack(array_or_sequence) || !nb::isinstance<nb::sequence>(array_or_sequence)) {
    return {to_tensor(array_or_sequence)};
  }
  Tensors tensors;
  for (const nb::handle array : array_or_sequence) tensors.push_back(to_tensor(array));
  return tensors;
}

Tensors call_with_gil(nb::handle callable, const Tensors& inputs) {
  const nb::gil_scoped_acquire gil;
  return to_tensors(callable(*nb::cast(inputs)));
}

MultiFunction Argument<MultiFunction>::convert(const Callable& given) {
  return [callable = shared_with_threads(given)](const Tensors& inputs) {
    return call_with_gil(*callable, inputs);
  };
}

Function Argument<Function>::convert(const Callable& given) {
  return [callable = shared_with_threads(given)](const Tensors& inputs) {
    const nb::gil_scoped_acquire gil;
    return to_tensor((*callable)(*nb::cast(inputs)));
  };
}

}  // namespace backreel::python
