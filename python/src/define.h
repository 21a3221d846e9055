#pragma once

#include <sstream>
#include <tuple>

#include "python/src/arguments.h"

// Binds the library's functions and result structs as they are declared.
namespace backreel::python {

using namespace nb::literals;

template <class Struct, class T>
struct Field {
  const char* name;
  T Struct::* member;
};
template <class Struct, class T>
Field(const char*, T Struct::*) -> Field<Struct, T>;

// The fields of an options struct, which Python gives as keywords. keywords.h lists them.
template <class Options>
inline constexpr std::tuple<> kKeywords{};

template <class T>
using Given = Argument<std::remove_cvref_t<T>>::Given;

// An object of a bound class, such as `self`, is passed on as it is.
template <class T>
concept Converted = !std::is_same_v<Given<T>, std::remove_cvref_t<T>>;
template <class T>
using Parameter = std::conditional_t<Converted<T>, const Given<T>&, T>;
template <class T>
using Held = std::conditional_t<Converted<T>, std::remove_cvref_t<T>, T>;

template <class T>
Held<T> convert(Parameter<T> given) {
  if constexpr (Converted<T>) {
    return Argument<std::remove_cvref_t<T>>::convert(given);
  } else {
    return given;
  }
}

// The arguments outlive the call, so other libraries get their arrays back once the GIL is held again.
template <class Function, class... Arguments>
auto call_without_gil(Function function, Arguments&&... arguments) {
  const nb::gil_scoped_release unlocked;
  return function(arguments...);
}

template <class Struct, class T>
auto keyword_for(const Field<Struct, T>& field) {
  if constexpr (std::is_same_v<T, Tensor> || requires(T value) { value.has_value(); }) {
    return nb::arg(field.name) = nb::none();
  } else if constexpr (std::is_same_v<T, Device>) {
    return nb::arg(field.name) = "cpu";
  } else {
    return nb::arg(field.name) = Struct{}.*field.member;
  }
}

template <class... Leading, class Scope, class Function, class Options, class... T, class... Extra>
void define_with_keywords(Scope& scope, const char* name, Function function,
                          const std::tuple<Field<Options, T>...>& fields, const Extra&... extra) {
  const auto bound = [function](Parameter<Leading>... leading, Parameter<T>... keywords) {
    Options options{};
    std::apply([&](const auto&... field) { ((options.*field.member = convert<T>(keywords)), ...); },
               kKeywords<Options>);
    return call_without_gil(function, convert<Leading>(leading)..., options);
  };
  std::apply(
      [&](const auto&... field) { scope.def(name, bound, extra..., nb::kw_only(), keyword_for(field)...); },
      fields);
}

// Binds a function, which runs without the GIL. `extra` names its parameters, except a last one that is an
// options struct, whose fields become keywords.
template <class Scope, class Result, class... Parameters, class... Extra>
void define(Scope& scope, const char* name, Result (*function)(Parameters...), const Extra&... extra) {
  using Last =
      std::remove_cvref_t<std::tuple_element_t<sizeof...(Parameters), std::tuple<void, Parameters...>>>;
  if constexpr (std::is_same_v<decltype(kKeywords<Last>), const std::tuple<>>) {
    const auto bound = [function](Parameter<Parameters>... given) {
      return call_without_gil(function, convert<Parameters>(given)...);
    };
    scope.def(name, bound, extra...);
  } else {
    [&]<size_t... I>(std::index_sequence<I...>) {
      define_with_keywords<std::tuple_element_t<I, std::tuple<Parameters...>>...>(scope, name, function,
                                                                                  kKeywords<Last>, extra...);
    }(std::make_index_sequence<sizeof...(Parameters) - 1>{});
  }
}

// A struct of results, which unpacks as a tuple does.
template <class Struct, class... T>
void define_result(nb::module_& module, const char* name, const Field<Struct, T>&... fields) {
  using Item = std::conditional_t<(std::is_same_v<T, Tensor> && ...), Tensor, nb::any>;
  const auto items = [fields...](const Struct& result) { return nb::make_tuple(result.*fields.member...); };
  nb::class_<Struct> type(module, name);
  (type.def_ro(fields.name, fields.member), ...);
  type.def("__len__", [](const Struct&) { return sizeof...(T); })
      .def("__iter__",
           [items](const Struct& result) -> nb::typed<nb::iterator, Item> { return nb::iter(items(result)); })
      .def("__getitem__",
           [items](const Struct& result, int index) -> nb::typed<nb::object, Item> {
             return nb::object(items(result).attr("__getitem__")(index));
           })
      .def("__repr__",
           [items, name](const Struct& result) { return nb::str("{}{}").format(name, items(result)); });
}

template <class T>
std::string printed(const T& value) {
  std::ostringstream text;
  text << value;
  return text.str();
}

using In = const Tensor&;

void define_runtime(nb::module_& module);
void define_tensor(nb::module_& module);
void define_autograd(nb::module_& module);
void define_everyday_ops(nb::module_& module);
void define_layers(nb::module_& module);
void define_training(nb::module_& module);
void define_files(nb::module_& module);
void define_checks(nb::module_& module);
void define_reference(nb::module_& module);
void define_torch_kernels(nb::module_& module);

}  // namespace backreel::python
