#pragma once

#include <backreel/files.h>
#include <backreel/tensor.h>

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "python/src/arrays.h"

// How Python's values become the library's arguments. nanobind's own conversions cannot throw, so they only
// check the type, and `Argument<T>::convert` does the rest with the library's errors.
namespace backreel::python {

// A Tensor, None, or an array of another library.
struct Array {
  nb::object object;
};

// A number, but not a tracked tensor of one element, which would lose its gradient.
struct Real {
  double value;
};

template <class T>
struct Argument {
  using Given = T;
  static T convert(T given) { return given; }
};

template <>
struct Argument<double> {
  using Given = Real;
  static double convert(Real given) { return given.value; }
};

template <>
struct Argument<Tensor> {
  using Given = Array;
  static Tensor convert(const Array& given) { return to_tensor(given.object); }
};

template <>
struct Argument<Tensors> {
  using Given = std::vector<Array>;
  static Tensors convert(const Given& given) {
    Tensors tensors;
    for (const Array& array : given) tensors.push_back(to_tensor(array.object));
    return tensors;
  }
};

template <>
struct Argument<TensorMap> {
  using Given = std::map<std::string, Array>;
  static TensorMap convert(const Given& given) {
    TensorMap tensors;
    for (const auto& [name, array] : given) tensors[name] = to_tensor(array.object);
    return tensors;
  }
};

template <>
struct Argument<Shape> {
  using Given = std::variant<int64_t, std::vector<int64_t>>;
  static Shape convert(const Given& given) {
    return given.index() == 0 ? Shape{std::get<0>(given)} : Shape(std::get<1>(given));
  }
};

// Devices and enumerators may also be given by name.
template <>
struct Argument<Device> {
  using Given = std::variant<std::string, Device>;
  static Device convert(const Given& given) {
    return given.index() == 0 ? Device::parse(std::get<0>(given)) : std::get<1>(given);
  }
};

nb::object enumerator_named(nb::handle type, const std::string& name);

template <class Enum>
  requires std::is_enum_v<Enum>
struct Argument<Enum> {
  using Given = std::variant<Enum, std::string>;
  static Enum convert(const Given& given) {
    if (given.index() == 0) return std::get<0>(given);
    return nb::cast<Enum>(enumerator_named(nb::cast(Enum{}).type(), std::get<1>(given)));
  }
};

template <class T>
  requires(std::is_same_v<T, DType> || std::is_same_v<T, double>)
struct Argument<std::optional<T>> {
  using Given = std::optional<typename Argument<T>::Given>;
  static std::optional<T> convert(const Given& given) {
    return given ? std::optional(Argument<T>::convert(*given)) : std::nullopt;
  }
};

// A callable that takes the tensors as its arguments, and returns an array or a sequence of them.
using Callable = nb::typed<nb::callable, nb::ellipsis, nb::any>;
// It may be copied and dropped without the GIL.
std::shared_ptr<const nb::object> shared_with_threads(nb::object object);
Tensors to_tensors(nb::handle array_or_sequence);
Tensors call_with_gil(nb::handle callable, const Tensors& inputs);

template <>
struct Argument<MultiFunction> {
  using Given = Callable;
  static MultiFunction convert(const Callable& given);
};

template <>
struct Argument<Function> {
  using Given = Callable;
  static Function convert(const Callable& given);
};

}  // namespace backreel::python

namespace nanobind::detail {

template <>
struct type_caster<backreel::python::Array> {
  NB_TYPE_CASTER(backreel::python::Array, const_name("backreel.protocols.Array"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value.object = borrow(source);
    return source.is_none() || backreel::python::has_dlpack(source);
  }
};

template <>
struct type_caster<backreel::python::Real> {
  NB_TYPE_CASTER(backreel::python::Real, const_name("float"))

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    make_caster<double> number;
    if (!number.from_python(source, flags, cleanup)) return false;
    value = {number.value};
    return !backreel::python::has_dlpack(source) || !getattr(source, "requires_grad", none()).is(Py_True);
  }
};

// An undefined tensor is None.
template <>
struct type_caster<backreel::Tensor> : type_caster_base<backreel::Tensor> {
  static handle from_cpp(backreel::Tensor tensor, rv_policy /*policy*/, cleanup_list* cleanup) noexcept {
    if (!tensor.defined()) return none().release();
    return type_caster_base::from_cpp(std::move(tensor), rv_policy::move, cleanup);
  }
};

template <>
struct type_caster<backreel::Shape> {
  NB_TYPE_CASTER(backreel::Shape, const_name("tuple[int, ...]"))

  static handle from_cpp(const backreel::Shape& shape, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    list sizes;
    for (const int64_t size : shape) sizes.append(size);
    return nanobind::tuple(sizes).release();
  }
};

}  // namespace nanobind::detail
