// What backreel.testing is built on.
#include "python/src/keywords.h"
#include "tools/check/flags.h"

namespace backreel::python {
namespace {

// Whether it passed, and what it printed. The paths among the arguments only name the tensors.
std::pair<bool, std::string> run_checker(const std::vector<std::string>& arguments, const TensorMap& tensors,
                                         const TensorMap& expected_tensors) {
  std::ostringstream out;
  std::optional<checker::Flags> flags;
  try {
    flags = checker::parse_flags(arguments, out);
  } catch (const std::runtime_error& bad_flag) {
    throw Error(bad_flag.what());
  }
  if (!flags) throw Error(out.str());
  flags->tensors = tensors;
  flags->expected_tensors = expected_tensors;
  const NoGrad no_grad;
  const bool passed = flags->command(*flags, out);
  return {passed, out.str()};
}

// The assertion's own message. Any other error, such as a bad index that a GPU found earlier, goes on.
std::optional<std::string> failure_of(const std::function<void()>& assertion) try {
  assertion();
  return std::nullopt;
} catch (const Error& error) {
  if (!std::string_view(error.what()).starts_with("assert_")) throw;
  return error.what();
}

void define_report(nb::module_& module) {
  using Row = CheckReport::Row;
  nb::class_<CheckReport> report(module, "CheckReport",
                                 "A table of named comparisons. It is true if it passed.");
  nb::class_<Row>(report, "Row")
      .def_ro("name", &Row::name)
      .def_ro("shape", &Row::shape)
      .def_ro("mismatches", &Row::mismatches)
      .def_ro("max_abs_error", &Row::max_abs_error)
      .def_ro("error_ratio", &Row::error_ratio);
  report.def(nb::init<>())
      .def("rows", [](const CheckReport& self) { return self.rows(); })
      .def("passed", &CheckReport::passed)
      .def("__bool__", &CheckReport::passed)
      .def("__repr__", &printed<CheckReport>);
  const auto add =
      +[](CheckReport& self, const std::string& name, In actual, In expected, const Tolerance& tolerance) {
        CheckReport one;
        one.add(name, actual, expected, tolerance);
        const nb::gil_scoped_acquire gil;  // Other threads may add rows too.
        self.add(one.rows()[0]);
      };
  define(report, "add", add, "name"_a, "actual"_a, "expected"_a);
}

}  // namespace

void define_checks(nb::module_& module) {
  nb::module_ checks = module.def_submodule("_checks");
  define_report(checks);
  const auto why_not_close = +[](In actual, In expected, const Tolerance& tolerance) {
    return failure_of([&] { assert_close(actual, expected, tolerance); });
  };
  define(checks, "why_not_close", why_not_close, "actual"_a.none(), "expected"_a.none());
  const auto why_not_equal = +[](In actual, In expected, bool equal_nan) {
    return failure_of([&] { assert_equal(actual, expected, equal_nan); });
  };
  define(checks, "why_not_equal", why_not_equal, "actual"_a.none(), "expected"_a.none(), "equal_nan"_a);
  define(checks, "error_ratio", &error_ratio, "actual"_a, "expected"_a,
         "rms(actual - expected) / rms(expected).");
  define(checks, "gradcheck", &gradcheck, "function"_a, "inputs"_a);
  define(checks, "compare_with_cpu", &compare_with_cpu, "function"_a, "inputs"_a);
  define(checks, "run_checker", &run_checker);
}

}  // namespace backreel::python
