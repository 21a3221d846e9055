// Safetensors and NumPy files.
#include "python/src/keywords.h"

namespace backreel::python {
namespace {

using Path = const std::filesystem::path&;

// A `with` block holds the lock.
struct LockBlock {
  std::filesystem::path path;
  std::optional<FileLock> lock = {};
};

}  // namespace

void define_files(nb::module_& module) {
  nb::class_<StoredTensor>(module, "StoredTensor", "A tensor's entry in a file's header.")
      .def_ro("stored_dtype", &StoredTensor::stored_dtype)
      .def_ro("dtype", &StoredTensor::dtype)
      .def_ro("shape", &StoredTensor::shape)
      .def_ro("bytes", &StoredTensor::bytes);
  nb::class_<SafetensorsFile> file(module, "SafetensorsFile",
                                   "An open file, whose tensors are read on request.");
  define(
      file, "__init__", +[](SafetensorsFile* self, Path path) { new (self) SafetensorsFile(path); },
      "path"_a);
  file.def("tensors", [](const SafetensorsFile& self) { return self.tensors(); })
      .def("metadata", [](const SafetensorsFile& self) { return self.metadata(); });
  const auto load = +[](const SafetensorsFile& self, const std::string& name, Device device) {
    return self.load(name, device);
  };
  define(file, "load", load, "name"_a, "device"_a = "cpu");

  define(module, "load_safetensors", &load_safetensors, "path"_a, "device"_a = "cpu");
  define(module, "save_safetensors", &save_safetensors, "path"_a, "tensors"_a);
  define(module, "load_npy", &load_npy, "path"_a, "device"_a = "cpu");
  define(module, "load_npz", &load_npz, "path"_a, "device"_a = "cpu");
  define(module, "save_npy", &save_npy, "path"_a, "tensor"_a);

  nb::class_<LockBlock>(module, "FileLock", "In a `with` block, an advisory lock on a path.")
      .def(nb::init<std::filesystem::path>(), "path"_a)
      .def("__enter__", [](LockBlock& block) { block.lock = FileLock(block.path); })
      .def("__exit__", [](LockBlock& block, const nb::args&) { block.lock.reset(); });
}

}  // namespace backreel::python
