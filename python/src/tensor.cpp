// Tensor, and the functions that make one.
#include <functional>
#include <limits>

#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "python/src/keywords.h"

namespace backreel::python {
namespace {

using Class = nb::class_<Tensor>;
using Number = std::variant<bool, int64_t, double>;

Number item(In x) {
  if (x.dtype() == boolean) return x.item<int64_t>() != 0;
  return is_floating_point(x.dtype()) ? Number(x.item<double>()) : Number(x.item<int64_t>());
}

// A copy, so that the tape need not guard against writes to it. NumPy has neither bf16 nor f8.
nb::object to_numpy(In x) {
  const bool widens = x.dtype() == bf16 || x.dtype() == f8e4m3fn || x.dtype() == f8e5m2;
  const Tensor copy =
      call_without_gil([&] { return detail::copy_of(x, widens ? f32 : x.dtype(), Device::cpu()); });
  return nb::module_::import_("numpy").attr("from_dlpack")(copy);
}

nb::object to_array(In x, nb::handle dtype, std::optional<bool> copy) {
  const nb::module_ numpy = nb::module_::import_("numpy");
  if (copy != false) return numpy.attr("asarray")(to_numpy(x), dtype);
  return numpy.attr("asarray")(numpy.attr("from_dlpack")(x), dtype, "copy"_a = false);
}

// Integers are select(), and slices are slice().
Tensor indexed(Tensor x, nb::handle index) {
  int dim = 0;
  for (const nb::handle part :
       nb::isinstance<nb::tuple>(index) ? nb::borrow<nb::tuple>(index) : nb::make_tuple(index)) {
    if (dim == x.dim()) throw nb::index_error("there are more indices than axes");
    if (nb::isinstance<nb::slice>(part)) {
      const auto [start, end, step, length] = nb::borrow<nb::slice>(part).compute(x.size(dim));
      if (step != 1) throw nb::value_error("a slice's step must be 1");
      x = x.slice(dim++, start, start + static_cast<int64_t>(length));
      continue;
    }
    int64_t position = 0;
    if (nb::isinstance<nb::bool_>(part) || !nb::try_cast(part, position)) {
      throw nb::type_error("an index must be an integer or a slice. See index_select, gather and unsqueeze");
    }
    if (position < -x.size(dim) || position >= x.size(dim)) {
      throw nb::index_error("the index is out of range");
    }
    x = x.select(dim, position);
  }
  return x;
}

void define_properties(Class& type) {
  type.def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("strides", &Tensor::strides, "In elements.")
      .def_prop_ro("dtype", &Tensor::dtype)
      .def_prop_ro("device", &Tensor::device)
      .def_prop_ro("ndim", &Tensor::dim)
      .def("dim", &Tensor::dim)
      .def("size", &Tensor::size, "dim"_a)
      .def("numel", &Tensor::numel)
      .def("is_contiguous", &Tensor::is_contiguous)
      .def(
          "raw_data", [](In x) { return reinterpret_cast<uintptr_t>(x.raw_data()); },
          "The first element's address.")
      .def("__len__", [](In x) { return x.size(0); })
      .def("__hash__", [](nb::handle self) { return reinterpret_cast<intptr_t>(self.ptr()); });
}

void define_copies_and_views(Class& type) {
  const auto to = [](In x, const std::variant<DType, Device, std::string>& target) {
    const nb::object given = nb::cast(target);
    if (target.index() == 0 || (target.index() == 2 && nb::hasattr(nb::cast(f32).type(), given))) {
      const DType dtype = convert<DType>(nb::cast<Given<DType>>(given));
      return call_without_gil([&] { return x.to(dtype); });
    }
    const Device device = convert<Device>(nb::cast<Given<Device>>(given));
    return call_without_gil([&] { return x.to(device); });
  };
  type.def("to", to, "target"_a, "A copy in a dtype or on a device, or this tensor if it fits.");
  define(type, "contiguous", +[](In x) { return x.contiguous(); });
  define(type, "clone", +[](In x) { return x.clone(); });
  define(type, "reshape", +[](In x, const Shape& shape) { return x.reshape(shape); }, "shape"_a);
  define(type, "expand", +[](In x, const Shape& shape) { return x.expand(shape); }, "shape"_a);
  type.def("transpose", &Tensor::transpose, "dim0"_a, "dim1"_a)
      .def("permute", &Tensor::permute, "dims"_a)
      .def("slice", &Tensor::slice, "dim"_a, "start"_a, "end"_a = std::numeric_limits<int64_t>::max())
      .def("select", &Tensor::select, "dim"_a, "index"_a)
      .def("squeeze", nb::overload_cast<>(&Tensor::squeeze, nb::const_))
      .def("squeeze", nb::overload_cast<int>(&Tensor::squeeze, nb::const_), "dim"_a)
      .def("unsqueeze", &Tensor::unsqueeze, "dim"_a)
      .def("detach", &Tensor::detach)
      .def("__getitem__", &indexed);
  define(type, "zero_", +[](Tensor x) { return x.zero_(); });
  define(type, "fill_", +[](Tensor x, double value) { return x.fill_(value); }, "value"_a);
  define(type, "copy_", +[](Tensor x, In source) { return x.copy_(source); }, "source"_a);
}

void define_elements(Class& type) {
  define(type, "item", &item);
  define(type, "__float__", +[](In x) { return x.item<double>(); });
  define(type, "__int__", +[](In x) { return x.item<int64_t>(); });
  define(type, "__bool__", +[](In x) { return x.item<double>() != 0; });
  define(type, "__repr__", &printed<Tensor>);
  type.def("__format__", [](nb::handle_t<Tensor> x, const std::string& format) {
    return format.empty() ? nb::str(x) : nb::str(x.attr("item")().attr("__format__")(format));
  });
  type.def("numpy", &to_numpy, "A copy, from any device. bf16 and f8 become f32.")
      .def("tolist", [](In x) { return to_numpy(x).attr("tolist")(); })
      .def("__array__", &to_array, "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack__", &to_capsule, nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
           "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", [](In x) { return dlpack_device(x.device()); });
  // So that NumPy leaves `array + tensor` to the tensor, which records it.
  type.attr("__array_priority__") = 1000;
}

void define_gradients(Class& type) {
  const auto grad = [](In x) {
    const Tensor grad = call_without_gil([&] { return x.grad(); });
    return grad.defined() ? std::optional(grad) : std::nullopt;
  };
  type.def_prop_ro("requires_grad", &Tensor::requires_grad)
      .def_prop_ro("is_leaf", &Tensor::is_leaf)
      .def_prop_ro("grad", grad, "A leaf's gradient, summed over all backward passes.");
  define(
      type, "set_requires_grad", +[](Tensor x, bool on) { return x.set_requires_grad(on); }, "on"_a = true);
  define(type, "set_grad", +[](Tensor x, In given) { x.set_grad(given); }, "grad"_a);
  define(type, "clear_grad", +[](Tensor x) { x.clear_grad(); });
  define(type, "set_grad_dtype", +[](Tensor x, DType dtype) { x.set_grad_dtype(dtype); }, "dtype"_a);
  const auto backward = +[](In x, In grad_output, const BackwardOptions& options) {
    grad_output.defined() ? x.backward(grad_output, options) : x.backward(options);
  };
  define(type, "backward", backward, "grad_output"_a = nb::none(),
         "Adds to each leaf's gradient. Only a tensor of one element needs no grad_output.");
}

// `reflected` is null for a comparison, which Python reflects by itself.
template <class Operator>
void define_operator(Class& type, const char* name, const char* reflected) {
  const auto define_for = [&]<class Other>(std::type_identity<Other>) {
    if constexpr (std::is_invocable_v<Operator, In, Other>) {
      define(
          type, name, +[](In x, Other other) -> Tensor { return Operator{}(x, other); }, nb::is_operator());
      if (reflected == nullptr) return;
      define(
          type, reflected, +[](In x, Other other) -> Tensor { return Operator{}(other, x); },
          nb::is_operator());
    }
  };
  define_for(std::type_identity<double>{});
  define_for(std::type_identity<In>{});
}

// `x op= other` writes to x, unless the result is to be recorded, which a write cannot be.
template <class Operator>
void define_assignment(Class& type, const char* name) {
  const auto define_for = [&]<class Other>(std::type_identity<Other>) {
    const auto assign = +[](Tensor x, Other other) {
      const Tensor result = Operator{}(x, other);
      return result.requires_grad() && !(x.requires_grad() && x.is_leaf()) ? result : x.copy_(result);
    };
    define(type, name, assign, nb::is_operator(), nb::rv_policy::move);
  };
  define_for(std::type_identity<double>{});
  define_for(std::type_identity<In>{});
}

void define_operators(Class& type) {
  define_operator<std::plus<>>(type, "__add__", "__radd__");
  define_operator<std::minus<>>(type, "__sub__", "__rsub__");
  define_operator<std::multiplies<>>(type, "__mul__", "__rmul__");
  define_operator<std::divides<>>(type, "__truediv__", "__rtruediv__");
  define_assignment<std::plus<>>(type, "__iadd__");
  define_assignment<std::minus<>>(type, "__isub__");
  define_assignment<std::multiplies<>>(type, "__imul__");
  define_assignment<std::divides<>>(type, "__itruediv__");
  define_operator<std::bit_and<>>(type, "__and__", "__rand__");
  define_operator<std::bit_or<>>(type, "__or__", "__ror__");
  define_operator<std::equal_to<>>(type, "__eq__", nullptr);
  define_operator<std::not_equal_to<>>(type, "__ne__", nullptr);
  define_operator<std::less<>>(type, "__lt__", nullptr);
  define_operator<std::less_equal<>>(type, "__le__", nullptr);
  define_operator<std::greater<>>(type, "__gt__", nullptr);
  define_operator<std::greater_equal<>>(type, "__ge__", nullptr);
  define(type, "__matmul__", &matmul, nb::is_operator());
  define(type, "__rmatmul__", +[](In x, In other) { return matmul(other, x); }, nb::is_operator());
  define(type, "__pow__", +[](In x, double exponent) { return pow(x, exponent); }, nb::is_operator());
  define(type, "__rpow__", +[](In x, double base) { return pow(base, x); }, nb::is_operator());
  define(type, "__neg__", +[](In x) { return -x; });
  define(type, "__invert__", +[](In x) { return ~x; });
  define(type, "__abs__", +[](In x) { return abs(x); });
}

void define_creation(nb::module_& module) {
  for (const auto& [name, make] :
       {std::pair{"empty", &empty}, {"zeros", &zeros}, {"ones", &ones}, {"rand", &rand}, {"randn", &randn}}) {
    define(module, name, make, "shape"_a);
  }
  for (const auto& [name, make] :
       {std::pair{"empty_like", &empty_like}, {"zeros_like", &zeros_like}, {"ones_like", &ones_like}}) {
    define(module, name, make, "like"_a);
  }
  define(module, "full", &full, "shape"_a, "value"_a);
  define(module, "scalar", &scalar, "value"_a);
  define(module, "linspace", &linspace, "first"_a, "last"_a, "count"_a);
  define(module, "randint", &randint, "low"_a, "high"_a, "shape"_a);
  define(
      module, "arange", +[](int64_t end, const Options& options) { return arange(end, options); }, "end"_a);
  define(module, "arange", &detail::arange, "start"_a, "end"_a, "step"_a = 1);
  define(
      module, "from_dlpack", +[](In array) { return array; }, "array"_a,
      "A tensor that shares the memory of another library's array.");
}

}  // namespace

void define_tensor(nb::module_& module) {
  Class type(module, "Tensor", nb::is_weak_referenceable(),
             "A shared handle to a strided array, on the CPU or a GPU.");
  define_properties(type);
  define_copies_and_views(type);
  define_elements(type);
  define_gradients(type);
  define_operators(type);
  define_creation(module);
}

}  // namespace backreel::python
