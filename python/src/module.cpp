#include <backreel/error.h>
#include <backreel/version.h>

#include "python/src/define.h"

namespace backreel::python {
namespace {

// A message may quote a file's name, which need not be UTF-8.
template <class Exception>
nb::handle define_error(nb::module_& module, const char* name, nb::handle bases, const char* doc) {
  PyObject* type =
      PyErr_NewExceptionWithDoc((std::string("backreel.") + name).c_str(), doc, bases.ptr(), nullptr);
  if (type == nullptr) throw nb::python_error();
  nb::handle(type).attr("__module__") = module.attr("__name__");
  module.attr(name) = nb::handle(type);
  const auto translate = [](const std::exception_ptr& thrown, void* python_type) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Exception& error) {
      const std::string what = error.what();
      const nb::object text =
          nb::steal(PyUnicode_DecodeUTF8(what.data(), std::ssize(what), "backslashreplace"));
      PyErr_SetObject(static_cast<PyObject*>(python_type), text.ptr());
    }
  };
  nb::register_exception_translator(translate, type);
  return type;
}

void define_module(nb::module_& module) {
  // Its report at exit would blame the library for what a program still holds.
  nb::set_leak_warnings(false);
  module.attr("__version__") =
      nb::str("{}.{}.{}").format(BACKREEL_VERSION_MAJOR, BACKREEL_VERSION_MINOR, BACKREEL_VERSION_PATCH);
  const nb::handle error =
      define_error<Error>(module, "Error", PyExc_RuntimeError, "What the library raises.");
  define_error<OutOfMemory>(module, "OutOfMemory", nb::make_tuple(error, nb::handle(PyExc_MemoryError)),
                            "An allocation failed. The program can free tensors and go on.");
  define_runtime(module);
  define_tensor(module);
  define_autograd(module);
  define_everyday_ops(module);
  define_layers(module);
  define_training(module);
  define_files(module);
  define_checks(module);
  nb::module_ reference = module.def_submodule("_reference");
  define_reference(reference);
  nb::module_ torch_kernels = module.def_submodule("_torch_kernels");
  define_torch_kernels(torch_kernels);
}

}  // namespace
}  // namespace backreel::python

NB_MODULE(_core, module) { backreel::python::define_module(module); }
