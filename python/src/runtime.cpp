// Dtypes, devices, memory, threads and the profiler.
#include "python/src/keywords.h"

namespace backreel::python {
namespace {

void define_device(nb::module_& module) {
  const auto equals = [](Device device, const Given<Device>& other) {
    if (other.index() == 1) return device == std::get<1>(other);
    return printed(device) == (std::get<0>(other) == "cuda" ? "cuda:0" : std::get<0>(other));
  };
  nb::class_<Device>(module, "Device", "Where a tensor's elements live. Any call also takes its name.")
      .def(
          "__init__", [](Device* self, std::string_view name) { new (self) Device(Device::parse(name)); },
          "name"_a)
      .def_static("cpu", &Device::cpu)
      .def_static("cuda", &Device::cuda, "index"_a = 0)
      .def_static("best", &Device::best, "The first GPU, else the CPU.")
      .def_static("parse", &Device::parse, "name"_a, R"(Takes "cpu", "cuda", "cuda:1" or "auto".)")
      .def("is_cpu", &Device::is_cpu)
      .def("is_cuda", &Device::is_cuda)
      .def("index", &Device::index)
      .def("__eq__", equals, nb::is_operator())
      .def("__hash__", &Device::index)
      .def("__repr__", &printed<Device>);
  define(module, "cuda_device_count", &cuda_device_count);
  define(module, "synchronize", &synchronize, "device"_a,
         "Waits for the device's queued work, and raises if a kernel found a bad index meanwhile.");
  define(
      module, "cuda_stream", +[](Device device) { return reinterpret_cast<intptr_t>(cuda_stream(device)); },
      "device"_a, "The handle of the stream that runs a GPU's work.");
}

// It is never freed, since the interpreter may be gone by then.
void set_python_handler(const std::optional<Callable>& handler) {
  static auto* const current = new nb::object;
  *current = handler ? nb::object(*handler) : nb::none();
  set_out_of_memory_handler([] {
    if (const nb::gil_scoped_acquire gil; gil && !current->is_none()) nb::object{*current}();
  });
}

void define_memory(nb::module_& module) {
  module.def("set_out_of_memory_handler", &set_python_handler, "handler"_a.none(),
             "Sets a function to call when an allocation has failed, before its last try.");
  nb::class_<MemoryStats>(module, "MemoryStats")
      .def_ro("live_bytes", &MemoryStats::live_bytes)
      .def_ro("peak_bytes", &MemoryStats::peak_bytes)
      .def_ro("cached_bytes", &MemoryStats::cached_bytes);
  define(module, "memory_stats", &memory_stats, "device"_a);
  define(module, "reset_peak_memory", &reset_peak_memory, "device"_a);
  define(module, "empty_cache", &empty_cache, "device"_a);
  define(module, "available_host_memory", &available_host_memory);
  define(module, "set_memory_debug", &set_memory_debug, "on"_a);
  define(module, "memory_debug", &memory_debug);
}

void define_profiler(nb::module_& module) {
  nb::class_<OpProfile>(module, "OpProfile")
      .def_ro("name", &OpProfile::name)
      .def_ro("backward", &OpProfile::backward)
      .def_ro("calls", &OpProfile::calls)
      .def_ro("host_seconds", &OpProfile::host_seconds)
      .def_ro("device_seconds", &OpProfile::device_seconds)
      .def_ro("bytes", &OpProfile::bytes);
  const auto trace = [](const Profile& profile) {
    std::ostringstream json;
    profile.write_trace(json);
    return json.str();
  };
  nb::class_<Profile>(module, "Profile")
      .def("ops", &Profile::ops)
      .def("trace", trace, "A timeline, as JSON that Perfetto opens.")
      .def("__repr__", &printed<Profile>);
  nb::class_<Profiler>(module, "Profiler", "Times the ops of all threads, from now until stop().")
      .def(nb::init<>())
      .def("stop", &Profiler::stop, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

void define_runtime(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType", "The type of a tensor's elements. Any call also takes its name.");
  for (const DType dtype : {boolean, u8, i8, i16, i32, i64, f8e4m3fn, f8e5m2, f16, bf16, f32, f64}) {
    dtypes.value(std::string(dtype_name(dtype)).c_str(), dtype);
  }
  dtypes.export_values();
  define(module, "element_size", &element_size, "dtype"_a);
  define(module, "is_floating_point", &is_floating_point, "dtype"_a);
  define_device(module);
  define_memory(module);
  define_profiler(module);
  define(module, "num_threads", &num_threads);
  define(module, "set_num_threads", &set_num_threads, "count"_a);
  define(module, "cpu_vector_level", &cpu_vector_level);
  define(module, "manual_seed", &manual_seed, "seed"_a);
}

}  // namespace backreel::python
